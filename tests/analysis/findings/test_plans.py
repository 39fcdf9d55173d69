"""Findings about a plan, each beside the healthy job that looks most like it."""

import pytest
from launching import cli, cli_json
from made_up import WHERE, MadeUp, applied, batch, planned
from msgspec.structs import replace

from distlog.events import measured

PLAN = applied(a=0, b=0, c=1, d=1)


def job_with(call):
    return MadeUp().add(call, ranks=[0]).add(PLAN)


def test_a_plan_that_is_as_the_planner_was_told_has_no_finding():
    assert job_with(planned(PLAN)).add(batch(a=1, b=1, c=1, d=1), 0).load().findings == []


def test_the_rank_with_another_plan_is_named():
    made = MadeUp(3).add(PLAN, ranks=[0, 1]).add(applied(a=1, b=0, c=1, d=1), ranks=[2])
    assert made.alarms() == [("plan_mismatch", [2])]


@pytest.mark.parametrize(("name", "expected"), [("A", [("unused_constraint", [])]), ("a", [])])
def test_a_constraint_must_name_a_table(name, expected):
    call = planned(PLAN, constraints={name: {"sharding_types": ["table_wise"]}})
    assert job_with(call).alarms() == expected


def test_planning_for_one_rank_of_two_is_a_topology_mismatch():
    crowded = applied(a=0, b=0)
    made = MadeUp().add(planned(crowded, world_size=1), ranks=[0]).add(crowded)
    assert made.alarms() == [("topology_mismatch", [])]


@pytest.mark.parametrize(("others", "expected"), [(1, [("pooling_mismatch", [0])]), (50, [])])
def test_wrong_pooling_factors_matter_where_they_upset_the_balance(others, expected):
    made = job_with(planned(PLAN)).add(batch(a=50, b=50, c=others, d=others), 0)
    assert made.alarms() == expected
    [balance] = (c for c in cli_json("doctor", made.path)["checked"] if c["code"] == "imbalance")
    assert ("no other placement" in balance["compared"]) == (not expected)


def test_a_hand_built_plan_with_an_idle_rank_is_imbalanced():
    assert MadeUp().add(applied(a=0, b=0)).add(batch(a=5, b=5), 0).alarms() == [("imbalance", [0])]


def test_under_2d_sharding_a_table_is_cut_within_its_replica_group():
    made = MadeUp(4).add(planned(applied(a=0, b=1)), ranks=[0])
    for first in (0, 2):
        part = applied(a=first, b=first + 1)
        ranks = [first, first + 1]
        made.add(replace(part, group=f"{first}-{first + 1}", global_ranks=True), ranks=ranks)
    findings = made.add(batch(a=100, b=1), 0).load().findings
    [finding] = [one for one in findings if one.code == "imbalance"]
    assert finding.ranks == [0, 2] and "column_wise(ranks=[0, 1])" in finding.advice
    assert "where 1.01 is possible" in finding.summary


def allocation(optimizer_bytes, itep_bytes=0):
    sizes = {"weight_bytes": 64_000, "optimizer_bytes": optimizer_bytes, "itep_bytes": itep_bytes}
    shards = [measured.AllocatedShard(table=name, offsets=[0, 0], **sizes) for name in "ab"]
    return measured.Allocation(**WHERE, shards=shards)


@pytest.mark.parametrize(
    ("state", "expected"), [(64_000, [("memory_underestimated", [0])]), (0, [])]
)
def test_optimizer_state_that_the_planner_missed_matters_where_room_is_tight(state, expected):
    made = job_with(planned(PLAN, capacity_bytes=200_000)).add(allocation(state), ranks=[0])
    assert made.alarms() == expected


@pytest.mark.parametrize(
    ("why", "expected"), [({"sparse": ".to()"}, [("not_pipelined", [])]), ({}, [])]
)
def test_a_module_that_the_pipeline_cannot_overlap(why, expected):
    event = measured.Pipelining(pipeline="P", pipelined=[], computed_by=why, untraced=[])
    assert job_with(planned(PLAN)).add(batch(a=1, b=1, c=1, d=1), 0).add(event).alarms() == expected


def test_diff_and_plan_mean_the_same_by_allocated():
    """Weights in host memory are not on the device, and ITEP's buffers are."""
    plan = applied(a=0, b=0)
    plan.device = "cuda"
    for table in plan.plan:
        table.compute_kernel = "fused_uvm"
    before, after = (
        MadeUp().add(plan).add(allocation(0, itep_bytes), ranks=[0]).load().path
        for itep_bytes in (1024, 2048)
    )
    assert "2.0 KiB -> 4.0 KiB" in cli("diff", before, after)
    assert "4.0 KiB" in cli("plan", after)


def test_a_module_whose_path_the_sharder_was_not_told_is_no_mismatch():
    plan = applied(a=0, b=1)
    plan.modules = ["sparse"]
    for part in (plan, *plan.tables, *plan.plan):
        part.module = ""
    assert MadeUp().add(plan).alarms() == []


def test_a_uvm_cache_counts_on_the_device():
    plan, held = applied(a=0, b=0), allocation(0)
    plan.device, plan.plan[0].compute_kernel = "cuda", "fused_uvm_caching"
    held.shards[0].cache_bytes = 500
    rank = MadeUp().add(plan).add(held, ranks=[0]).load().plans[-1].ranks[0]
    assert (rank.allocated_bytes, rank.allocated_device_bytes) == (128_500, 64_500)


@pytest.mark.parametrize(("ids", "expected"), [(40, [("imbalance", [0])]), (1, [])])
def test_a_lone_table_is_worth_splitting_only_if_it_has_many_ids(ids, expected):
    plan = applied(a=0)
    call = planned(plan, constraints={"a": {"pooling_factors": [ids]}})
    assert MadeUp().add(call, ranks=[0]).add(plan).add(batch(a=ids), 0).alarms() == expected


def test_ids_a_sample_that_only_vary_are_no_drift():
    made = job_with(planned(PLAN))
    for step in range(12):
        made.add(batch(a=1 + 9 * (step % 2), b=1, c=1, d=1), step)
    assert [table.drift for table in made.load().plans[-1].tables] == [None] * 4


def test_where_ranks_take_turns_at_sampling_the_lookups_are_still_those_of_all():
    plan = replace(applied(a=0, b=1), group="0-191")
    made = MadeUp(192).add(plan)
    turns = measured.turns_of(192)
    for step in range(6):
        made.add(batch(a=3, b=1), step, [r for r in made.ranks if (r + step) % turns == 0])
    assert turns == 3
    assert [table.lookups for table in made.load().plans[0].tables] == [192 * 8 * 3, 192 * 8]
