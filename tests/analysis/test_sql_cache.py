"""What `sql --all` keeps between queries never shows in an answer."""

import shutil
from pathlib import Path

import pytest
from launching import cli_json
from made_up import MadeUp

from distlog.analysis.sql import cache, collecting
from distlog.events.job import Log
from distlog.events.timing import LOAD, SAVE, Checkpoint


def ask(query):
    return [tuple(row.values()) for row in cli_json("sql", "--all", ".", query)]


@pytest.fixture
def opened(monkeypatch):
    """The runs that had to be opened."""
    paths = []

    class Counted(collecting.Record):
        def __init__(self, path, **options):
            paths.append(path)
            super().__init__(path, **options)

    monkeypatch.setattr(collecting, "Record", Counted)
    return paths


def test_a_run_is_opened_once_and_again_when_it_or_distlog_has_changed(opened, monkeypatch):
    made, query = MadeUp().ends(), "SELECT status, attempts FROM runs"
    assert ask(query) == ask(query) == [("succeeded", 1)] and len(opened) == 1
    made.restart().raises(0, "bad batch").ends()
    assert ask(query) == ask(query) == [("failed", 2)] and len(opened) == 2
    monkeypatch.setattr(cache, "code_digest", lambda: b"another version")
    assert ask(query) == [("failed", 2)] and len(opened) == 3


def test_a_run_that_may_go_on_is_never_kept(opened):
    MadeUp()
    assert ask("SELECT attempts FROM runs") == ask("SELECT attempts FROM runs") == [(1,)]
    assert len(opened) == 2


def test_each_line_has_its_own_run_also_after_one_is_renamed_or_removed():
    for name in ("a", "b", "c"):
        made = MadeUp().add(Log(level="INFO", message=f"of {name}", source="stdout"))
        made.load().path.rename(name)
    query = "SELECT run, message FROM logs JOIN runs USING (run) WHERE run != 'a' ORDER BY 1"
    assert ask(query) == [("b", "of b"), ("c", "of c")]
    shutil.rmtree("b")
    Path("c").rename("b")
    assert ask(query) == [("b", "of c")]
    assert sorted(path.name for path in Path("cache/distlog").glob("*/*")) == ["a", "b"]


def test_the_findings_of_a_resumed_run_follow_its_neighbours(opened):
    def moving(op):
        how = {"function": f"torch.{op}", "path": "/a.pt", "is_state": True, "duration_ms": 1}
        return MadeUp().add(Checkpoint(number=0, op=op, **how)).load().path

    _, resumed = moving(SAVE), moving(LOAD)
    ask("FROM findings")
    ask("FROM findings")
    assert len(opened) == 2
    Path("20260101-000000-another-0000").mkdir()
    ask("FROM findings")
    assert [path.name for path in opened[2:]] == [resumed.name]


def test_a_cache_that_is_damaged_or_cannot_be_written_changes_no_answer():
    MadeUp().raises(1, "bad batch").load()
    query, answer = "SELECT code, ranks FROM findings WHERE position = 0", [("crash", [1])]
    assert ask(query) == answer
    entries = list(Path("cache/distlog").glob("*/*/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-5])
    assert ask(query) == answer
    shutil.rmtree("cache")
    Path("cache").touch()
    assert ask(query) == answer
