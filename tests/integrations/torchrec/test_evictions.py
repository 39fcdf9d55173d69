"""Timelines of ITEP and ZCH tables."""

import contextlib
import time
import types

import pytest
import torch
from launching import JOBS, alarms, cli, cli_json, forked
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel, itep_embeddingbag
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import itep_embedding_modules
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim import RowWiseAdagrad
from versions import needs

import distlog
from distlog.testing import install_itep_cpu_ops, run_ranks

META, CPU = torch.device("meta"), torch.device("cpu")


def sharded(module, sharder, choice):
    plan = by_hand.construct_module_sharding_plan(
        module, {"t": choice}, sharder=sharder, device_type="cpu"
    )
    return DistributedModelParallel(
        module, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def batch(ids):
    return KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))


def zch(size, **options):
    return MCHManagedCollisionModule(
        size, CPU, LRU_EvictionPolicy(), eviction_interval=1, **options
    )


PRUNED_SEQUENCES = needs("torchrec", "1.2", "ITEP for sequences")


def pruned_sequences(steps, ids_at, reload_at=None):
    install_itep_cpu_ops()
    tables = EmbeddingCollection([EmbeddingConfig(10, 8, "t", feature_names=["f"])], device=META)
    module = itep_embedding_modules.ITEPEmbeddingCollection(
        tables, GenericITEPModule({"t": 1000}, pruning_interval=1000)
    )
    model = sharded(
        module,
        itep_embeddingbag.ITEPEmbeddingCollectionSharder(),
        by_hand.table_wise(0, compute_kernel="fused"),
    )
    for step in range(steps):
        if step == reload_at:
            model.module._iter.zero_()  # as loading the first checkpoint would
        model(batch(ids_at(step)))["f"].values().sum().backward()


@pytest.mark.parametrize(("sharding", "copies"), [("table_wise", 1), ("column_wise", 2)])
def test_timeline_and_savings_of_the_sample(sharding, copies):
    run = forked(JOBS / "pruned_model.py", f"--sharding={sharding}")
    item = run.evictions[0]
    assert (item.name, item.evicted_rows, item.rows) == ("t_item_id", 623, 400)
    assert [p.step for p in item.passes] == [2, 5, 8, 19, 29, 39, 59, 79]
    assert all(p.resets_rows == (p.step > 20) for p in item.passes if p.evicted_rows)
    assert sum(p.evicted_share for p in item.passes) == pytest.approx(623 / 400)
    # A row is 16 floats, and each shard has one more for its optimizer, and buffers of its own.
    assert item.saved_bytes == (8000 - 400) * (16 + copies) * 4 - copies * 8000 * 12
    assert max(map(len, cli("evictions", run.path).splitlines())) <= 100


@PRUNED_SEQUENCES
def test_sequence_collection_counts_ids_with_no_row_and_its_pass_is_a_pause(monkeypatch):
    monkeypatch.setattr(GenericITEPModule, "flush_uvm_cache", lambda itep: time.sleep(0.2))
    # Ids 500 to 503 have no row until the first pass gives them the rows of unseen ids.
    run = run_ranks(lambda: pruned_sequences(4, lambda step: torch.arange(500, 504)), 2)
    [table] = run.evictions
    [first] = table.passes
    assert (first.step, first.evicted_rows, first.occupancy, first.unmapped_share) == (2, 4, 0.4, 0)
    before = run.events("torchrec.remapping", step=1)[0].data["tables"]
    assert before == [{"table": "t", "ids": 8, "unmapped": 8}]
    pauses = [pause for event in run.events("job.time") for pause in event.data.get("pauses", ())]
    assert [(step, ms >= 200) for step, cause, ms, _ in pauses if cause == "itep_pass"] == [
        (2, True)
    ]


@PRUNED_SEQUENCES
def test_a_reloaded_checkpoint_repeats_iterations_as_new_passes():
    run = run_ranks(lambda: pruned_sequences(13, lambda s: torch.arange(4) + 9 * s, reload_at=7), 2)
    passes = [(item.step, item.iteration) for item in run.evictions[0].passes]
    assert passes == [(2, 2), (5, 5), (9, 2), (12, 5)]


def test_zch_full_overflows():
    [finding] = alarms(forked(JOBS / "faults.py", "zch_full"))
    assert (finding.code, finding.tables) == ("zch_overflow", ["t_user"])


def test_zch_evictions_are_the_ids_that_lost_their_slot():
    def job():
        module, lost = zch(21, name="t"), 0
        for step in range(10):
            before = set(module._mch_sorted_raw_ids.tolist()) - {2**63 - 1}
            module({"f": JaggedTensor(torch.arange(8) + 8 * step, lengths=torch.ones(8).long())})
            lost += len(before - set(module._mch_sorted_raw_ids.tolist()))
        distlog.event("lost", count=lost)

    run = run_ranks(job, 1)
    assert run.evictions[0].evicted_rows == run.events("lost")[0].data["count"] > 0
    assert [finding.code for finding in alarms(run)] == ["eviction_churn"]


@needs("torchrec", "1.3", "choosing a row-wise kernel by hand")
def test_sharded_zch_adds_up_its_shards_and_takes_any_hash():
    def job():
        install_itep_cpu_ops()  # ZCH resets rows through the same CUDA-only operator
        tables = [EmbeddingBagConfig(100, 8, "t", feature_names=["f"])]
        module = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(tables, device=META),
            ManagedCollisionCollection({"t": zch(100)}, tables),
        )
        _apply_optimizer_in_backward(RowWiseAdagrad, module.parameters(), {"lr": 0.1})
        model = sharded(
            module,
            ManagedCollisionEmbeddingBagCollectionSharder(),
            by_hand.row_wise(compute_kernel="fused"),
        )
        for _ in range(5):
            model(batch(torch.arange(1, 21) * 2**58))[0].values().sum().backward()

    run = run_ranks(job, 2)
    [table] = run.evictions
    assert (table.name, table.method, table.rows, table.occupancy) == ("t", "zch", 100, 0.2)
    assert (table.evicted_rows, table.unmapped_share, alarms(run)) == (0, 0, [])
    shown = " ".join(cli("show", run.path).split())
    assert "eviction_interval=1, eviction_policy=LRU_EvictionPolicy, zch_size=100" in shown


@needs("torchrec", "1.7", "ITEP's reports of its state")
def test_a_loaded_state_that_lacks_iteps_mapping_is_shown():
    def job():
        install_itep_cpu_ops()
        tables = EmbeddingBagCollection(
            [EmbeddingBagConfig(10, 8, "t", feature_names=["f"])], device=META
        )
        module = itep_embedding_modules.ITEPEmbeddingBagCollection(
            tables, GenericITEPModule({"t": 100})
        )
        sharder = itep_embeddingbag.ITEPEmbeddingBagCollectionSharder()
        model = sharded(module, sharder, by_hand.row_wise(compute_kernel="fused"))
        state = {key: value for key, value in model.state_dict().items() if "row_util" not in key}
        model.load_state_dict(state, strict=False)

    text = " ".join(cli("evictions", run_ranks(job, 2).path).split())
    assert "ranks 0-1 loaded had no t_itp_row_util" in text and "into a state dict" in text


def test_a_users_pruning_logger_still_gets_its_events():
    loggers = pytest.importorskip("torchrec.modules.pruning_logger")

    def job():
        seen = []

        class Mine(loggers.PruningLogger):
            @classmethod
            @contextlib.contextmanager
            def pruning_logger(cls, event, *args, **kwargs):
                seen.append(event)
                yield types.SimpleNamespace()

        GenericITEPModule({"t": 10}, pruning_logger_type=Mine)
        distlog.event("seen", events=seen)

    assert run_ranks(job, 1).events("seen")[0].data == {"events": ["ITEP_MODULE_INIT"]}


def test_runs_filters_on_itep():
    pruned = forked(JOBS / "pruned_model.py", "--steps=2", name="pruned")
    run_ranks(lambda: None, 1, name="plain")
    [listed] = cli_json("runs", "--itep")["runs"]
    assert (listed["id"], listed["itep"][0]["pruning_interval"]) == (pruned.path.name, 20)
    assert [run["name"] for run in cli_json("runs")["runs"]].count("plain") == 1
