"""What is made of timed lookups: each table's share, the findings, the fit and the next step."""

from types import SimpleNamespace

import pytest
from launching import cli, cli_json
from made_up import WHERE, MadeUp, applied, batch, planned
from made_up_times import GIB, MIB, timed, with_memory

from distlog.analysis.plans import current_plan
from distlog.analysis.plans.shapes import rank_totals
from distlog.analysis.plans.step_cost import add_expected_lookup_ms, expected_cost
from distlog.cli.replan_times import gains_no_time, step_text
from distlog.cli.terminal import open_record
from distlog.events import measured
from distlog.events.advice import ConstraintsFile, GivenConstraints, Prediction
from distlog.events.lookup_times import Kernels, LookupTimes
from distlog.events.timing import Loader
from distlog.replan import fitting
from distlog.replan.request import Changes
from distlog.replan.search import Replanned
from distlog.replan.trials import Trial

LOPSIDED, LEVEL = {"a": 0, "b": 0, "c": 1, "d": 1}, {"a": 0, "b": 1, "c": 0, "d": 1}


def job(
    lookup_ms,
    step_ms,
    owners=LOPSIDED,
    ids=(50, 50, 1, 1),
    has_planner=True,
    given=None,
    steps=(1, 2, 3, 4, 5, 16, 32),
    workers=0,
    cpu_wait=0,
    data=0,
    stall_ms=0,
):
    """`lookup_ms(step)` gives each rank's time, of which a third is the forward pass."""
    plan, made = applied(**owners), MadeUp().add(Loader(dataset="Clicks", workers=workers))
    spent = {"compute": step_ms - data, "data": data, "cpu_wait": cpu_wait}
    if given:
        made.add(given, ranks=[0])
    if has_planner:
        made.add(planned(plan), ranks=[0])
    made.add(plan).add(batch(**dict(zip(owners, ids, strict=True))), 0)
    for rank in made.ranks:
        held = [name for name, owner in owners.items() if owner == rank]
        made.add(Kernels(**WHERE, first=0, tables=[held]), ranks=[rank])
        for step in steps:
            times = lookup_ms(step)
            own, waited = times[rank], max(times) - times[rank]
            exchanges = {"input_dist_comms": 1, "fwd_comms": 2 + waited, "bwd_comms": 3}
            kernels = [(0, own / 3, own * 2 / 3)]
            made.add(LookupTimes(call=0, kernels_ms=kernels, exchanges_ms=exchanges), step, [rank])
    stalled = {"compute": step_ms + stall_ms, "cpu_wait": stall_ms}
    spend = {20: stalled} if stall_ms else {}
    return timed(lambda step, rank: spend.get(step, spent), steps=40, made=made).load()


def plan_of(run):
    return current_plan(open_record(run.path))


@pytest.mark.parametrize("code", ["pooling_mismatch", "imbalance"])
@pytest.mark.parametrize(
    ("lookup_ms", "step_ms", "severity", "words"),
    [
        ((60, 2), 100, "warning", "would save up to 29 ms of a 100 ms step"),
        ((6, 0.2), 260, "note", "Sharding is not the bottleneck"),
        ((1.2, 0.2), 8, "note", "would save only 0.5 ms"),
        ((30, 29), 70, "note", "The balance of lookups is not the bottleneck"),
    ],
)
def test_a_finding_warns_by_what_the_step_would_gain(code, lookup_ms, step_ms, severity, words):
    run = job(lambda step: lookup_ms, step_ms, has_planner=code == "pooling_mismatch")
    [finding] = [one for one in run.findings if one.code in ("pooling_mismatch", "imbalance")]
    assert (finding.code, finding.severity, finding.ranks) == (code, severity, [0])
    assert words in finding.summary


@pytest.mark.parametrize(
    ("lookup_ms", "step_ms", "waits", "severity", "words"),
    [
        ((60, 2), 1000, {"cpu_wait": 900}, "warning", "29 ms a step, on a host that is not busy"),
        ((6, 0.2), 1000, {"cpu_wait": 740}, "note", "Sharding is not the bottleneck"),
        ((6, 0.2), 260, {"stall_ms": 90_000}, "note", "Sharding is not the bottleneck"),
        ((60, 2), 200, {"data": 100, "workers": 2}, "note", "The DataLoader is the bottleneck"),
        ((60, 2), 200, {"data": 100}, "warning", "up to 29 ms"),  # the rank makes its own batches
    ],
)
def test_a_step_that_waits_is_judged_by_what_it_waits_for(
    lookup_ms, step_ms, waits, severity, words
):
    run = job(lambda step: lookup_ms, step_ms, **waits)
    [finding] = [one for one in run.findings if one.code == "pooling_mismatch"]
    assert finding.severity == severity and words in finding.summary


def test_later_steps_weigh_as_many_steps_as_they_stand_for():
    run = job(lambda step: (60 if step > 10 else 3, 3), 100)
    assert [rank.lookup_ms for rank in run.plans[-1].ranks] == pytest.approx([60, 3])


def test_tables_of_one_kernel_divide_its_time_and_a_lone_table_keeps_it():
    run = job(lambda step: (60, 3), 100, {"a": 0, "b": 0, "c": 1}, ids=(300, 100, 1))
    tables = run.plans[-1].tables
    assert [table.shards[0].lookup_ms for table in tables] == pytest.approx([45, 15, 3], rel=0.01)
    assert [table.is_apportioned for table in tables] == [True, True, False]
    printed = " ".join(cli("plan", run.path).split())
    assert "71% apportioned" in printed and "c 3 5% measured" in printed
    assert "lookups take 60 ms (60%) and the all-to-alls 6 ms (6%)" in printed


def levelled(recorded):
    new = plan_of(job(lambda step: (1, 1), 1, LEVEL))
    add_expected_lookup_ms(new, recorded)
    new.plan.ranks = rank_totals(new.plan, new.call)
    return new


def expected_ms(recorded):
    return expected_cost(levelled(recorded), recorded).step_ms


def test_the_step_is_expected_to_lose_what_the_slowest_rank_loses():
    steady = plan_of(job(lambda step: (60, 2), 100))
    assert expected_ms(steady) == pytest.approx(100 - 60 + 31)
    # Where times vary, one of two level ranks is usually slower than its median.
    noisy = plan_of(job(lambda step: ({16: 60, 32: 70}.get(step, 50), 2), 100))
    assert 73 < expected_ms(noisy) < 78


@pytest.mark.parametrize(("step_ms", "is_needless"), [(100, False), (2000, True)])
def test_constraints_are_offered_only_if_they_shorten_the_step(step_ms, is_needless):
    recorded = plan_of(job(lambda step: (60, 2), step_ms))
    result = Replanned(best=Trial(SimpleNamespace(sourced=levelled(recorded)), []))
    assert gains_no_time(recorded, result, Changes(observed=True)) == is_needless
    assert not gains_no_time(recorded, result, Changes(observed=True, world_size=4))


@pytest.mark.parametrize(
    ("options", "is_predicted", "words"),
    [
        ({"cpu_wait": 15}, True, "a rank waited for a CPU for 15% of its time"),
        ({"cpu_wait": 35}, False, "the host was busy"),
        ({"data": 15, "workers": 2}, False, "its DataLoader's workers for 15% of the step"),
        ({"steps": (2, 3)}, False, "timed in only 2 steps"),
    ],
)
def test_a_run_whose_step_would_not_repeat_promises_none(options, is_predicted, words):
    recorded = plan_of(job(lambda step: (60, 2), 100, **options))
    new = levelled(recorded)
    assert (expected_cost(new, recorded) is not None) == is_predicted
    assert words in step_text(recorded, Trial(SimpleNamespace(sourced=new), []))


def test_no_step_is_expected_of_another_number_of_ranks():
    recorded, new = (plan_of(job(lambda step: (60, 2), 100)) for _ in range(2))
    new.plan.world_size = 4
    assert expected_cost(new, recorded) is None


def test_diff_holds_the_expected_step_against_the_measured_one():
    steps = {"step_ms_before": 100, "step_ms_after": 72}
    promise = Prediction(run="A", balance_before=2, balance_after=1, **steps)
    file = ConstraintsFile(predicted=promise)
    given = GivenConstraints(path="better.json", digest="1", file=file, of_script={})
    runs = job(lambda step: (60, 2), 100), job(lambda step: (31, 31), 80, LEVEL, given=given)
    gain = cli_json("diff", *(run.path for run in runs))["gain"]
    assert gain["predicted_step_ms"] == [100, 72]
    assert gain["measured_step_ms"] == pytest.approx([100, 80])
    assert "10% below B's measured step" in cli("diff", *(run.path for run in runs))
    hindered = job(lambda step: (31, 31), 160, LEVEL, given=given, cpu_wait=80)
    assert "not tested by B: the host was busy" in cli("diff", runs[0].path, hindered.path)


@pytest.mark.parametrize(("is_same_gpu", "left_gib"), [(True, 32), (False, 32 - 12)])
def test_the_reservation_is_what_a_gpu_held_beside_its_tables(is_same_gpu, left_gib):
    """A GPU of 80 GiB holds 16 GiB, 6 of them in tables. The planner was told of 32 GiB."""
    plan = applied(a=0, b=1)
    plan.device, call = "cuda", planned(plan)
    call.topology.compute_device, call.topology.capacity[0].hbm_bytes = "cuda", 32 * GIB
    made = MadeUp().add(call, ranks=[0]).add(plan)
    for rank, name in enumerate("ab"):
        sizes = {"weight_bytes": 6 * GIB, "optimizer_bytes": 0}
        shards = [measured.AllocatedShard(table=name, offsets=[0, 0], **sizes)]
        held = measured.Allocation(**WHERE, device_memory_bytes=80 * GIB, shards=shards)
        made.add(held, ranks=[rank])
    with_memory(lambda place, rank: 15 * GIB / MIB, made, points=3, field="cuda_reserved_bytes")
    record = open_record(made.load().path)
    fit = fitting.with_reservation(fitting.Fit(), record, current_plan(record), call, is_same_gpu)
    assert (fit.reserved_bytes, fit.hbm_bytes) == (12 * GIB, left_gib * GIB)
