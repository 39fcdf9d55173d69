"""Who is blamed for a job that died, hung or is slow."""

import pytest
from made_up import MadeUp, at

import distlog
from distlog.events import job, sharding
from distlog.store import memory_samples, progress

LOST, TIMED_OUT = "gloo: Connection closed by peer", "gloo: Timed out waiting for recv"


def test_a_job_that_ends_with_0_has_no_finding():
    assert MadeUp().load().findings == []


def test_a_rank_that_lost_its_peer_is_a_victim_though_it_was_recorded_first():
    run = MadeUp().raises(0, LOST, type="RuntimeError").raises(1, "bad shard").load()
    [finding] = run.findings
    assert (finding.code, finding.ranks, finding.step) == ("crash", [1], 3)
    assert "Victims: rank 0 (lost a peer)." in finding.evidence


def test_a_crash_that_a_restart_got_over_is_a_warning():
    [finding] = MadeUp().raises(1, "bad shard").ends().restart().load().findings
    assert (finding.code, finding.severity, finding.attempt) == ("crash", "warning", 0)


@pytest.mark.parametrize(("available", "for_memory"), [(1, True), (50, False)])
def test_a_kill_is_put_down_to_memory_only_when_that_was_short(available, for_memory):
    sample = job.MemorySample(
        us=0, rss_bytes=40, limit_bytes=100, available_bytes=available, limited_by="cgroup"
    )
    made = MadeUp().by_launcher(job.Memory(rank=1, samples=[sample], oom_kills=0))
    made.exits(1, -9, at(3)).exits(0, -15, at(3), stopped_by_launcher=True)
    [finding] = made.load().findings
    assert (finding.code, finding.ranks) == ("killed", [1])
    assert ("lack of memory" in finding.summary) == for_memory


def test_a_signal_to_the_launcher_blames_no_rank():
    made = MadeUp().by_launcher(job.Stopped(signal="SIGTERM", first_rank=0))
    for rank in made.ranks:
        made.exits(rank, -15, at(3), stopped_by_launcher=True)
    assert made.alarms() == [("killed", [])]


@pytest.mark.parametrize(
    ("frozen_seconds", "frozen", "verdict"),
    [(115, [0], ("hang", [0])), (10, [0], ("killed", [])), (115, [0, 1], ("killed", []))],
    ids=["deadlocked at its end", "pickling", "all suspended"],
)
def test_a_rank_long_frozen_after_its_peer_left_is_named_at_a_stop(frozen_seconds, frozen, verdict):
    made = MadeUp()
    last_seen = at(3, us=made.us)
    if 1 not in frozen:
        made.add(job.Finish(phase="forward"), ranks=[1]).exits(1, 0, last_seen)
    made.us = last_seen.snapshot.us + frozen_seconds * 10**6
    made.by_launcher(job.Stopped(signal="SIGTERM", first_rank=0))
    made.us += 30 * 10**6  # the launcher's grace period does not count
    for rank in frozen:
        made.exits(rank, -9, last_seen, stopped_by_launcher=True)
    assert made.alarms() == [verdict]


def test_a_timeout_blames_the_rank_outside_the_collective():
    made = MadeUp(3).raises(0, TIMED_OUT, type="RuntimeError")
    made.exits(1, -15, at(3), stopped_by_launcher=True)
    made.exits(2, -15, at(3, waiting=True), stopped_by_launcher=True)
    assert made.alarms() == [("hang", [1])]


def test_a_rank_whose_stack_was_never_seen_is_not_blamed():
    made = MadeUp().raises(0, TIMED_OUT, type="RuntimeError")
    made.exits(1, -15, job.RankState(step=3, phase="backward"), stopped_by_launcher=True)
    assert made.alarms() == [("hang", [])]


def test_a_stall_that_ended_is_a_note():
    made = MadeUp().by_launcher(job.Stall(rank=0, idle_seconds=130, responsive=True, state=at(3)))
    findings = made.by_launcher(job.Resumed(rank=0, after="stall")).load().findings
    assert [(finding.code, finding.severity) for finding in findings] == [("hang", "note")]


def looked_at(steps, step_ms, waiting):
    """Makes a run as format 1 had it. `waiting` is in how many of 100 looks each rank waited."""
    made = MadeUp(format=1)
    for count, last in ((1, 0), (steps - 1, steps - 1)):
        window = job.Steps(count=count, total_ms=count * step_ms, max_ms=step_ms, phases_ms={})
        made.add(window, last)
    for rank, count in enumerate(waiting):
        made.add(job.Waits(steps=steps, samples=100, waiting=count, busy_at={}), steps - 1, [rank])
    return made


@pytest.mark.parametrize(("waiting", "expected"), [(5, [("straggler", [1])]), (70, [])])
def test_a_straggler_waits_much_less_than_its_peers(waiting, expected):
    made = looked_at(steps=50, step_ms=100, waiting=(80, waiting))
    assert made.alarms() == expected


def test_a_rank_that_cost_a_short_job_under_a_second_is_no_straggler():
    made = looked_at(steps=20, step_ms=40, waiting=(80, 5))
    assert made.alarms() == []


def test_the_planners_error_is_no_plan_and_not_a_crash():
    error = sharding.PlannerFailure(type="PlannerError", message="nothing fits")
    made = MadeUp().add(sharding.PlannerCall(planner="P", duration_ms=1, error=error), ranks=[0])
    assert made.raises(0, "nothing fits", type="PlannerError").alarms() == [("no_plan", [0])]


@pytest.mark.parametrize(("available", "for_memory"), [(1, True), (50, False)])
def test_a_container_that_was_killed_whole_leaves_its_memory_samples(available, for_memory):
    made = MadeUp(1)
    writer = made.spool(0).writer
    record = progress.ProgressFile(made.folder / f"{writer.name}.progress")
    record.set_position(3, progress.FORWARD, 4)
    sample = job.MemorySample(
        us=0, rss_bytes=40, limit_bytes=100, available_bytes=available, limited_by="cgroup"
    )
    memory_samples.write(made.folder, writer, [job.Memory(rank=0, samples=[sample], oom_kills=0)])
    cause = distlog.load(made.path).findings[0]
    assert (cause.code, cause.step) == ("killed", 3) and "cgroup" in cause.evidence[0]
    assert ("for lack of memory" in cause.summary) == for_memory
