"""An excerpt is read straight from the spools, and has to give what their merge gives."""

import shutil
from pathlib import Path

import pytest
from made_up import MadeUp

from distlog.analysis.record import Record
from distlog.analysis.timing.times import TIMES
from distlog.events import job
from distlog.events.kinds import built_in_kinds
from distlog.events.timing import TimeWindow
from distlog.merge import excerpt, unmerged
from distlog.merge.excerpt import Extent

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def kind_by_kind(monkeypatch):
    monkeypatch.setattr(unmerged, "_FEW_LINES", 0)  # as in a large run


def model(name):
    return job.Model(name=name, wrapper="DDP")


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_all_of_a_short_run_is_in_its_excerpt(name):
    run = shutil.copytree(STORED / name, Path(name))
    part, whole = Record(run, Extent.ENDS), Record(run)
    assert part.manifest.attempts == whole.manifest.attempts
    for kind in built_in_kinds():
        assert part.typed(kind) == whole.typed(kind), kind
    query = "SELECT rank, step, spent_ms FROM times ORDER BY place"
    # DuckDB adds up in any order, which can change a sum's last bit.
    expected = [(*row, pytest.approx(ms, rel=1e-12)) for *row, ms in whole.select(TIMES, query)]
    assert list(part.select(TIMES, query)) == expected != []


def test_the_nth_copies_of_the_ranks_go_together_and_a_launchers_stay_apart():
    made = MadeUp(3).add(model("a")).add(model("b"), ranks=[2]).add(model("a"), ranks=[0, 2])
    made.by_launcher(model("a")).by_launcher(model("a")).restart(3).add(model("a"), ranks=[1])
    events = Record(made.path, Extent.ESSENTIAL).typed(job.Model)
    assert [(event.attempt, event.data.name, event.ranks) for event in events] == [
        (0, "a", [0, 1, 2]),
        (0, "b", [2]),
        (0, "a", [0, 2]),
        (0, "a", []),
        (0, "a", []),
        (1, "a", [1]),
    ]


@pytest.mark.parametrize(
    ("intact", "damaged"),
    [(b'{"seq":1', b'{"seq":-1'), (b'"us":', b"\xff\0"), (b'"DDP"}', b'"DD'), (b'"DDP"', b"7")],
)
def test_a_damaged_line_costs_only_itself(intact, damaged):
    made = MadeUp(3).add(model("a")).add(model("b"))
    [segment] = made.folder.glob("a0-r1-*essential*")
    first, second, third = segment.read_bytes().splitlines(keepends=True)
    segment.write_bytes(first + second.replace(intact, damaged) + third)
    events = Record(made.path, Extent.ESSENTIAL).typed(job.Model)
    assert [(event.data.name, event.ranks) for event in events] == [("a", [0, 2]), ("b", [0, 1, 2])]


def test_a_crowded_run_keeps_every_ranks_rare_events_and_latest_times(monkeypatch):
    monkeypatch.setattr(excerpt, "_ESSENTIAL_BYTES", 0)
    made = MadeUp(3).add(model("a"))
    for number in range(5):
        made.add(TimeWindow(number=number, end_us=made.us, steps=1, spent_ms=[1] * 7), number)
    record = Record(made.path, Extent.ENDS)
    assert [event.ranks for event in record.typed(job.Model)] == [[0, 1, 2]]
    assert list(record.events(["log"])) == []
    times = record.select(TIMES, "SELECT rank, step FROM times ORDER BY place")
    assert list(times) == [(rank, step) for rank in range(3) for step in (3, 4)]
