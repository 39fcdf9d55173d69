"""The planner's assumptions against the running job."""

import pytest
import torch
import torch.distributed as dist
from launching import JOBS, alarms, cli, cli_json, forked
from small_model import BATCH, DIM, FEATURES, KEYS, ROWS, Model, placed, planned, train
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    KeyedJaggedTensor,
)
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.planner import ParameterConstraints
from versions import needs

from distlog.testing import run_ranks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("case", "code", "tables", "words"),
    [
        ("optimizer_bytes", "memory_underestimated", None, ["97.7 MiB", "48.9 MiB", "Adagrad"]),
        ("constraint_typo", "unused_constraint", ["t_user"], ["t_usr"]),
        ("not_pipelined", "not_pipelined", None, ["sparse", "permute"]),
    ],
)
def test_fault_gives_its_finding_and_no_other_alarm(case, code, tables, words):
    [finding] = alarms(forked(JOBS / "faults.py", case))
    assert (finding.code, finding.severity) == (code, "warning")
    assert tables in (None, sorted(finding.tables))
    assert all(word in finding.summary + finding.advice for word in words)


def test_wrong_pooling_factors_are_found_with_what_they_cost():
    run = forked(JOBS / "faults.py", "pooling")
    [finding] = [one for one in run.findings if one.code == "pooling_mismatch"]
    assert alarms(run) in ([], [finding])  # by the times of this machine
    assert sorted(finding.tables) == ["t_shop", "t_user"] and "would save" in finding.summary
    assert "pooling_factors=[80.0]" in finding.advice


@pytest.mark.parametrize("job", [("faults.py", "healthy"), ("click_model.py",)])
def test_healthy_job_gets_no_finding(job):
    assert forked(JOBS / job[0], *job[1:]).findings == []


def test_no_fit_names_tables_bytes_and_a_capacity_that_works():
    run = forked(JOBS / "faults.py", "no_fit", check=False)
    finding = run.findings[0]
    assert (finding.code, finding.ranks, len(finding.tables)) == ("no_plan", [0], 4)
    # 50 million rows of 64 floats are 11.9 GiB, and a rank has 8.
    assert "11.9 GiB a shard, 3.9 GiB more" in " ".join(finding.evidence)
    assert "ddr_cap=24 << 30" in finding.advice
    assert cli_json("replan", run.path, "--hbm", "24GiB")["error"] is None
    assert cli_json("replan", run.path, "--hbm", "23GiB", code=1)["error"]


def test_constraints_that_leave_no_option_are_named():
    def job():
        planned(Model(), b=ParameterConstraints(sharding_types=["row_wise"]))

    finding = run_ranks(job, 2, check=False).findings[0]
    assert (finding.code, finding.tables) == ("no_plan", ["b"])
    assert "row_wise" in finding.evidence[0]


def test_lookups_follow_each_sharding_type():
    def job():
        model = Model()
        plan = placed(
            model,
            a=by_hand.table_wise(rank=0),
            b=by_hand.column_wise(ranks=[0, 1]),
            c=by_hand.row_wise(),
            d=by_hand.data_parallel(),
        )
        train(model, plan, (2, 3, 4, 5, 6), highest=ROWS // 2)  # all in the first row-wise shard

    tables = {table.name: table for table in run_ranks(job, 2).plans[-1].tables}
    assert tables["a"].ids_per_sample == {"a1": 2, "a2": 3}
    assert {name: [shard.lookups for shard in table.shards] for name, table in tables.items()} == {
        "a": [5 * BATCH * 2],
        "b": [4 * BATCH, 4 * BATCH],
        "c": [5 * BATCH * 2, 0],
        "d": [6 * BATCH, 6 * BATCH],
    }


@needs("torchrec", "1.3", "this plan on CPU")
def test_sequence_tables_are_measured_like_bags():
    def job():
        model = Model(sequence=True)
        train(model, planned(model), (20, 30, 1, 1, 1))

    plan = run_ranks(job, 2).plans[-1]
    table = next(table for table in plan.tables if table.name == "a")
    assert (table.ids_per_sample, table.shards[0].lookups) == ({"a1": 20, "a2": 30}, 50 * BATCH * 2)
    assert table.shards[0].allocated_bytes == ROWS * DIM * 4


def test_allocation_counts_weights_and_state_with_the_latest_rate():
    def job():
        model = Model()
        _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.25})
        model = train(model, planned(model))
        for _, optimizer in model.fused_optimizer.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 0.125
        model.fused_optimizer.step()
        model(KeyedJaggedTensor(KEYS, torch.zeros(5).long(), lengths=torch.ones(5).long()))

    table = run_ranks(job, 2).plans[-1].tables[0]
    assert (table.optimizer, table.learning_rate) == ("exact_adagrad", 0.125)
    assert table.shards[0].allocated_bytes == 2 * ROWS * DIM * 4


def test_itep_buffers_are_counted():
    tables = forked(JOBS / "pruned_model.py", "--sharding=table_wise", "--steps=3").plans[-1].tables
    counted = {table.name: table.shards[0].itep_bytes for table in tables}
    assert counted == {"t_user_id": 2000 * 12, "t_item_id": 8000 * 12, "t_country": 0}


def test_hand_built_plan_with_an_idle_rank_is_imbalanced():
    def job():
        model = Model()
        train(model, placed(model, **{name: by_hand.table_wise(rank=0) for name in FEATURES}))

    [finding] = run_ranks(job, 2).findings
    assert (finding.code, finding.ranks) == ("imbalance", [0])


def test_one_heavy_table_that_cannot_be_split_is_no_warning():
    def job():
        model = Model()
        train(model, planned(model), (1, 1, 200, 1, 1))

    run = run_ranks(job, 2)
    assert ([f.code for f in run.findings], alarms(run)) == (["imbalance", "pooling_mismatch"], [])
    assert "sharding_types=['table_wise'] keeps b from being split" in run.findings[0].summary


def test_planning_for_fewer_ranks_than_the_job_has():
    def job():
        model = Model()
        train(model, planned(model, world_size=dist.get_world_size() - 1))

    finding = alarms(run_ranks(job, 2))[0]
    assert finding.code == "topology_mismatch"
    assert "Topology(world_size=2)" in finding.advice


def test_pipeline_phases_are_named_as_torchrec_names_them():
    run = forked(JOBS / "click_model.py", "--steps=5")
    rank = cli_json("plan", run.path)["ranks"][1]
    assert {"forward", "backward", "optimizer", "next_batch"} <= rank["phases_ms"].keys()
    assert max(map(len, cli("plan", run.path).splitlines())) <= 100
