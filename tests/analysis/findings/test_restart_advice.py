"""A restart is advised, or advised against, only for a reason that the record shows."""

import itertools
from pathlib import Path

import pytest
from made_up import MadeUp

from distlog.analysis.failures import recurrence
from distlog.analysis.failures.recurrence import Failed
from distlog.analysis.findings import examine
from distlog.analysis.record import Record
from distlog.events import job

_seconds = itertools.count()


def diagnosis(made):
    return examine(Record(made.load().path))


def stored(made):
    """Moves a run into one directory with the test's others."""
    Path("runs").mkdir(exist_ok=True)
    path = made.load().path.rename(f"runs/20260101-{next(_seconds):06}-train-abcd")
    return Record(path).path


def failed(rank, host, step, hosts=16, **fields):
    fields = {"command": ["train.py"], "code": "hang", "error": "", "is_hardware": False} | fields
    return Failed(
        name=f"step {step}",
        step=step,
        ranks=frozenset([rank]),
        hosts=frozenset([f"h{host}"]),
        world_size=8 * hosts,
        all_hosts=frozenset(f"h{number}" for number in range(hosts)),
        **fields,
    )


@pytest.mark.parametrize(("type", "helps"), [("NameError", "no"), ("OSError", "unknown")])
def test_one_crash_is_judged_by_its_error(type, helps):
    found = diagnosis(MadeUp().raises(1, "x", type=type))
    assert (found.restart.helps, found.restart.follows) == (helps, None)
    assert found.findings[0].evidence[-1].startswith("Restart: ")


def test_a_job_that_was_stopped_from_outside_can_go_on():
    made = MadeUp().by_launcher(job.Stopped(signal="SIGTERM", first_rank=0))
    made.exits(0, -15, stopped_by_launcher=True).exits(1, -15, stopped_by_launcher=True)
    assert diagnosis(made).restart.helps == "yes"


def test_a_run_that_succeeded_or_recovered_gets_no_advice():
    assert diagnosis(MadeUp()).restart is None
    assert diagnosis(MadeUp().raises(1, "x").ends().restart()).restart is None


@pytest.mark.parametrize(("step", "answer"), [(3, ("no", "step")), (9, ("unknown", None))])
def test_attempts_are_compared(step, answer):
    restart = diagnosis(MadeUp().raises(1, "x", 3).ends().restart().raises(0, "x", step)).restart
    assert (restart.helps, restart.follows) == answer


def test_a_run_is_compared_with_the_earlier_runs_of_its_directory():
    first, _, last = (
        stored(m) for m in (MadeUp().raises(1, "x"), MadeUp(), MadeUp().raises(1, "x"))
    )
    found = examine(Record(last))
    assert found.restart.follows == "step" and first.name in found.findings[0].evidence[-2]
    assert examine(Record(first)).restart.follows is None


def test_a_directory_of_thousands_of_runs_costs_a_bounded_number_of_reads(monkeypatch):
    last = stored(MadeUp().raises(1, "x"))
    for number in range(3000):
        Path(f"runs/20250101-{number:06}-damaged-abcd").mkdir()
    read, read_manifest = [], recurrence.read_manifest
    monkeypatch.setattr(recurrence, "read_manifest", lambda p: read.append(p) or read_manifest(p))
    assert examine(Record(last)).restart.helps == "unknown" and len(read) == 50


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        ([failed(40, 2, 70)], ("host", ["h2"], [])),
        ([failed(17, 2, 70)], ("host", ["h2"], [17])),
        ([failed(17, 9, 70)], ("rank", [], [17])),
        ([failed(40, 9, 500)], ("step", [], [])),
        ([failed(40, 2, 70, command=["other.py"])], ("host", ["h2"], [])),
        ([failed(17, 9, 500, command=["other.py"])], None),
        ([failed(40, 9, 70)], None),
        ([failed(40, 9, 70), failed(17, 2, 500)], None),
    ],
)
def test_what_a_failure_follows(earlier, expected):
    found = recurrence.recurrence(failed(17, 2, 500), earlier)
    assert (found and found[:3]) == expected


@pytest.mark.parametrize(
    ("hosts", "times", "follows"), [(1, 9, None), (2, 1, None), (2, 3, "host")]
)
def test_a_host_is_not_blamed_for_what_chance_explains(hosts, times, follows):
    earlier = [failed(1 + time % 7, 0, time, hosts) for time in range(times)]
    found = recurrence.recurrence(failed(0, 0, 500, hosts), earlier)
    assert (found and found.follows) == follows
