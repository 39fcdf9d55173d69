"""What a command derives from a large run is kept for the next, and never changes an answer."""

import errno
import time

import pytest
from launching import cli, cli_json
from made_up import MadeUp
from made_up_resumes import add_load, add_save, fingerprint

from distlog.analysis import findings, removal
from distlog.events.metrics import MetricValues, SeriesPart
from distlog.events.resuming import Schedule
from distlog.merge import derived, tables
from distlog.merge.rows import Rows
from distlog.store import layout


@pytest.fixture
def made(monkeypatch):
    monkeypatch.setattr("distlog.analysis.record._SMALL_BYTES", 0)
    return with_loss(MadeUp(), step=1, loss=0.5).ends()


def with_loss(made, step, loss):
    series = SeriesPart(name="loss", source="loss", serial=step, points=[(step, made.us, loss)])
    return made.add(MetricValues(series=[series]), step)


def last_loss(made):
    return cli_json("metrics", made.path)["series"][0]["points"][-1][1]


def causes(made, code=0):
    found = cli_json("doctor", made.path, code=code)["findings"]
    return [(one["code"], one["ranks"]) for one in found]


def kept(made):
    return sorted((made.path / layout.DERIVED).glob("*"))


def test_the_second_doctor_derives_nothing_and_says_the_same_of_a_damaged_run(made, monkeypatch):
    made.spool(1).write("job.metrics", {"series": 7}, 3, True)
    first = cli_json("doctor", made.path)
    assert [finding["code"] for finding in first["findings"]] == ["incomplete"]
    monkeypatch.setattr(tables, "_write", lambda *args: pytest.fail("a table was built again"))
    monkeypatch.setattr(Rows, "unreadable", lambda *args: pytest.fail("events were checked again"))
    assert cli_json("doctor", made.path) == first


def test_the_merge_makes_the_checks_for_doctor(made, monkeypatch):
    made.restart().raises(1, "bad batch").ends()
    monkeypatch.setattr("distlog.cli.merge._MANY_RANKS", 2)
    cli("merge", made.path)
    monkeypatch.setattr(findings, "_run_check", lambda *args: pytest.fail("checked again"))
    assert causes(made, code=1) == [("crash", [1])]


def test_the_checks_are_made_again_once_a_file_beside_the_events_changes(made):
    assert causes(made) == []
    (made.folder / "a0-r1-p1-abcdef.progress").write_bytes(b"damaged")
    assert causes(made) == [("incomplete", [])]


def test_the_checks_are_made_again_once_more_of_the_run_that_saved_has_arrived(made):
    made.us = time.time_ns() // 1000  # a run's saves come after its start
    schedules = [Schedule("StepLR", 40, 100)]
    add_save(made, 39, schedules=schedules)
    made.path = made.path.rename(layout.new_run_id("saved"))
    [segment] = made.path.glob("spools/*/a0-r0-*.essential-*")
    whole = segment.read_bytes()
    segment.write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    for other in made.path.glob("spools/*/a0-r1-*"):
        other.unlink()
    resumed = MadeUp()
    resumed.us = made.us
    add_load(resumed, 40, weights=[fingerprint(2)], schedules=schedules).ends()
    assert causes(resumed) == []
    segment.write_bytes(whole)
    assert [code for code, _ in causes(resumed)] == ["bad_resume"]


def test_the_checks_of_a_resumed_run_are_made_again_once_an_older_run_has_arrived(made):
    resumed = add_load(MadeUp(), 40, weights=[fingerprint(2)]).ends()
    causes(resumed)
    before = kept(resumed)
    made.path.rename(layout.new_run_id("older"))
    causes(resumed)
    assert [path.name.split("-")[0] for path in set(kept(resumed)) - set(before)] == ["diagnosis"]


def test_a_check_that_failed_is_tried_again(made, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, "raised on purpose")

    with monkeypatch.context() as patch:
        patch.setattr(tables, "_write", fail)
        assert ("incomplete", []) in causes(made)
    assert causes(made) == []


def test_a_run_that_has_grown_is_read_anew_and_keeps_one_file_of_a_table(made):
    assert last_loss(made) == 0.5
    before = kept(made)
    assert last_loss(with_loss(made, step=2, loss=0.25)) == 0.25
    assert len(kept(made)) == len(before) > 0


def test_other_values_in_a_progress_record_or_other_code_make_a_new_file(tmp_path, monkeypatch):
    def get(text):
        return files.file("table", lambda p: p.write_text(text), lambda p: p.read_text(), other)

    files, other = derived.DerivedFiles(tmp_path, "merged"), tmp_path / "other"
    other.write_text("one")
    assert [get("first"), get("unused")] == ["first", "first"]
    other.write_text("two")
    assert get("second") == "second"
    monkeypatch.setattr(derived, "code_digest", lambda: b"another version")
    assert get("third") == "third"


def test_a_damaged_file_is_made_again(made):
    last_loss(made)
    for path in kept(made):
        path.write_bytes(path.read_bytes()[:-20])
    assert last_loss(made) == 0.5


def test_a_folder_that_cannot_be_written_only_costs_time(made, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(derived.shutil, "copyfile", refuse)
    assert last_loss(made) == 0.5
    assert kept(made) == []


def test_the_files_go_with_their_run(made):
    last_loss(made)
    assert kept(made)
    removal.remove(made.path)
    assert not made.path.exists()


def test_a_small_run_keeps_nothing():
    made = with_loss(MadeUp(), step=1, loss=0.5).ends()
    assert last_loss(made) == 0.5
    assert not (made.path / layout.DERIVED).exists()
