"""A check is clear only where it had its facts."""

import pytest
from made_up import WHERE, MadeUp, applied, at, batch, planned
from made_up_resumes import add_load, add_save
from msgspec.structs import replace

from distlog.analysis.findings import all_checks, examine
from distlog.analysis.record import Record
from distlog.events import (
    collectives,
    compiling,
    hardware,
    ids,
    job,
    layers,
    learning,
    measured,
    passes,
    setup,
    tensors,
    training,
    zeroing,
)
from distlog.events.layout import RankLayout, WholeBatch
from distlog.events.metrics import MetricValues, SeriesPart, Window
from distlog.events.timing import MemoryPoint, MemorySeries, StepWaits, TimeWindow

CODES = {code for check in all_checks() for code in check.codes}
ENDINGS = {"out_of_memory", "crash", "killed", "hang"}
# Each integration, with the codes that could not be found without it.
NEEDED_BY = {
    "process.exceptions": "out_of_memory crash",
    "process.watchdog": "hang input_bound memory_growth",
    "process.garbage": "uneven_work",
    "process.memory": "memory_growth",
    "process.setup": "setup_mismatch",
    "metrics.loss": "diverging loss_spike non_finite not_learning",
    "torch.backward": "diverging loss_spike non_finite not_learning replica_drift straggler"
    " uneven_work",
    "torch.batches": "repeated_data input_mismatch",
    "torch.checkpoints": "bad_resume",
    "torch.compiling": "recompiling",
    "torch.context_parallel": "input_mismatch",
    "torch.layers": "not_learning",
    "torch.layout": "input_mismatch",
    "torch.models": "input_mismatch",
    "torch.finiteness": "non_finite",
    "torch.gpus": "hardware_fault",
    "torch.ledger.calls": "collective_mismatch straggler uneven_work",
    "torch.ledger.native": "straggler uneven_work",
    "torch.loaders": "input_bound empty_epoch repeated_data",
    "torch.optimizers": "not_learning replica_drift",
    "torch.passes": "empty_epoch repeated_data",
    "torch.replicas": "model_mismatch",
    "torch.root_model": "non_finite repeated_data input_mismatch",
    "torch.state.fingerprints": "bad_resume",
    "torch.weights": "not_learning replica_drift",
    "torch.zeroing": "not_learning",
    "torchrec.allocation": "memory_underestimated",
    "torchrec.feeding": "empty_epoch trained_on_eval",
    "torchrec.hash_zch": "zch_overflow",
    "torchrec.ids": "table_size",
    "torchrec.inputs": "feature_order id_out_of_range imbalance pooling_mismatch not_learning"
    " table_size",
    "torchrec.itep": "eviction_churn",
    "torchrec.pipeline": "not_pipelined empty_epoch trained_on_eval",
    "torchrec.pipelining": "not_pipelined",
    "torchrec.planner": "no_plan unused_constraint topology_mismatch pooling_mismatch"
    " memory_underestimated",
    "torchrec.sharding": "plan_mismatch feature_order id_out_of_range imbalance pooling_mismatch"
    " not_learning table_size topology_mismatch memory_underestimated not_on_meta not_pipelined",
    "torchrec.zch": "zch_overflow eviction_churn",
}


def add_training(made, steps=20):
    made.add(collectives.Group(number=0, name="0", ranks="0-1", backend="gloo"))
    made.add(setup.NodeSetup(script="a.py", digests={}, arguments=[], versions={}, environment={}))
    made.add(hardware.GpusInUse(uuids=["GPU-0"]))
    made.by_launcher(hardware.Gpu(uuid="GPU-0", index=0, hears_xids=True))
    weight = setup.Weight("w", [4], "float32", setup.TRAINED)
    made.add(setup.Replica(wrapper="DDP", ranks="0-1", number=0, weights=[weight]))
    made.add(RankLayout(groups={"data": "0-1", "context": "0-1"}, parameters=4))
    made.add(compiling.Compilation(name="a.py:3 in forward", number=0, duration_ms=900), 0)
    made.add(WholeBatch(fingerprint=1), 0)
    checked = [learning.CheckedWeight("w", 4, 0)]
    made.add(learning.CheckedWeights(model=0, groups=["0-1"], weights=checked), 0)
    made.add(learning.Optimizer(name="SGD", settings={}), 0)
    made.add(zeroing.Zeroing(optimizer="SGD", number=0, is_kept=False), 1)
    updated = [layers.Updated("w", 0, 0, "float32", 4, 4)]
    made.add(layers.UpdatedWeights(number=0, optimizer="SGD", weights=updated), 0)
    made.add(layers.WeightUpdate(of=0, rates=[0.1], gradients=[1], weights=[1], updates=[0.1]), 0)
    epoch = {"ending": passes.EXHAUSTED, "use": passes.TRAINING, "batches": steps}
    made.add(passes.LoaderPass(serial=0, loop=0, number=0, dataset=0, **epoch), 0)
    for step in range(steps):
        window = Window.of(step, made.us, 1 / (step + 1))
        loss = SeriesPart(name="loss", source="loss", serial=step, windows=[window])
        made.add(MetricValues(series=[loss]), step)
        made.add(learning.Checksums(model=0, updates=step, sums=[step], norms=[step]), step)
        for rank in made.ranks:
            made.add(learning.Batch(fingerprint=2 * step + rank, replicas="0-1"), step, [rank])
        spent_ms = [0, 95, 0, 5, 0, 0]
        times = TimeWindow(
            number=step, end_us=made.us, steps=1, spent_ms=spent_ms, lengths_ms=[100]
        )
        times.waits = [StepWaits(step, "host", 100, {"0": 5}, 0, 30, 65)]
        made.add(times, step)
    points = [MemoryPoint(n * 10**6, n, 1 << 20, 0, 1 << 30, None, None) for n in range(steps)]
    return made.add(MemorySeries(points=points, limit_bytes=1 << 31, limited_by="host"))


def add_torchrec(made):
    plan = applied(a=0, b=1)
    made.add(planned(plan, constraints={"a": {}}), ranks=[0]).add(plan).add(batch(a=1, b=1), 0)
    made.add(measured.Allocation(**WHERE, shards=[]))
    made.add(tensors.Features(**WHERE, first=True, keys=["a", "b"], dtypes={}), 0)
    made.add(measured.Pipelining(pipeline="P", pipelined=["sparse"], computed_by={}, untraced=[]))
    made.add(training.Pipeline(name="P", module="torchrec", bases=[], arguments={}))
    made.add(passes.Handover(turns=1), 9)
    seen = ids.ShardIds(table="a", row_offset=0, lookups=8, distinct_ids=8, by_lookups=[(1, 8)])
    made.add(ids.IdProfile(**WHERE, batches=1, shards=[seen]), 0, [0])
    shard = training.ShardEviction(table="a", row_offset=0, rows=1000, evicted_rows=0, used_rows=8)
    for step in (1, 2, 3):
        made.add(training.Eviction(method="zch", iteration=step, shards=[shard]), step, [0])
    return made


def exit_with_ledgers(made):
    state = replace(at(19), ledger=job.Ledger())
    state.snapshot.positions = {"0": 20}
    for rank in made.ranks:
        made.exits(rank, 0, state)
    return made


def healthy(made=None):
    made = add_load(add_save(made or MadeUp(), 0), 1)
    return exit_with_ledgers(add_torchrec(add_training(made)))


def outcomes(made):
    """Returns the codes that were looked at and clear, and those that do not apply."""
    diagnosis = examine(Record(made.load().path))
    assert not [finding for finding in diagnosis.findings if "not checked" in finding.summary]
    clear = [check for check in diagnosis.checked if check.outcome == "clear"]
    return {c.code for c in clear if not c.reason}, {c.code for c in clear if c.reason}


def test_every_code_is_clear_in_a_healthy_and_full_record():
    assert outcomes(healthy()) == (CODES, set())


def test_each_clear_check_says_what_it_compared():
    compared = {c.code: c.compared for c in examine(Record(healthy().load().path)).checked}
    assert all(compared.values())
    assert "in 20 steps" in compared["non_finite"]
    assert "20 calls in 1 group" in compared["collective_mismatch"]
    assert "in 20 steps" in compared["loss_spike"]
    assert "1 constraint " in compared["unused_constraint"]
    assert "none of 2 ranks" in compared["straggler"] and "1 module" in compared["not_pipelined"]
    assert "in 20 timed steps" in compared["uneven_work"]
    assert "19 steps" in compared["slowdown"] and "19 steps" in compared["input_bound"]
    assert "in 1 compile of 1 function" in compared["recompiling"]
    assert compared["plan_mismatch"] == "2 ranks applied the same plan for 2 tables"


def test_a_trend_is_not_clear_after_two_steps():
    looked_at, needless = outcomes(exit_with_ledgers(add_training(MadeUp(), steps=2)))
    assert not {"memory_growth", "loss_spike", "diverging", "not_learning"} & (looked_at | needless)


def test_a_record_of_nothing_but_exit_codes_clears_only_the_endings():
    looked_at, needless = outcomes(MadeUp())
    assert looked_at == ENDINGS | {"incomplete"}
    of_torchrec = {c for n in NEEDED_BY if n.startswith("torchrec") for c in NEEDED_BY[n].split()}
    others = {"setup_mismatch", "hardware_fault", "bad_resume", "recompiling"}
    assert needless == of_torchrec - {"not_learning", "empty_epoch"} | others


def test_a_job_without_torchrec_has_no_unknown_code():
    looked_at, needless = outcomes(exit_with_ledgers(add_training(MadeUp())))
    assert looked_at | needless == CODES and "not_learning" in looked_at


def test_checks_that_compare_ranks_do_not_apply_to_one_rank():
    _, needless = outcomes(MadeUp(ranks=1))
    assert needless >= {"straggler", "replica_drift", "model_mismatch", "collective_mismatch"}


@pytest.mark.parametrize("name", NEEDED_BY)
def test_what_a_disabled_integration_would_have_shown_is_not_clear(name):
    looked_at, needless = outcomes(healthy().add(job.Integrations(disabled=[name])))
    assert (CODES - looked_at, needless) == (set(NEEDED_BY[name].split()), set())


def lose_events(made):
    made.spool(1).skip(7)
    made.add(job.Process(host="host-a", pid=1))


def garble_an_event(made):
    made.spool(1).write("job.metrics", {"series": 7}, 3, True)


@pytest.mark.parametrize("harm", [lose_events, garble_an_event])
def test_nothing_is_clear_where_events_were_lost(harm):
    made = healthy()
    harm(made)
    assert outcomes(made) == (set(), set())


def test_nothing_is_clear_where_a_rank_is_missing():
    made = MadeUp(ranks=2)
    made.restart(ranks=3)
    made.spool(2).close()
    for path in made.folder.glob("a1-r2-*"):
        path.unlink()
    made.ranks = range(2)
    assert outcomes(healthy(made)) == (set(), set())
