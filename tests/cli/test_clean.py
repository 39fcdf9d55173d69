"""`distlog clean`."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import click
import pytest
from launching import cli, cli_json

import distlog
from distlog.events.job import End
from distlog.store import layout, progress
from distlog.store.spool import Spool

DAY = 86400
STORED = Path(__file__).parents[1] / "stored"


def make(name, days_old, kilobytes=10, has_ended=True):
    identity = layout.Identity.new(name)
    identity.created -= days_old * DAY
    run = Path("runs", identity.id).absolute()
    layout.create_run(run, identity)
    spool = Spool(run / "spools/0123abcd", layout.Writer.new(0, 0), 1 << 30)
    spool.write("n", {"text": "x" * 1000 * kilobytes}, None, True)
    if has_ended:
        spool.emit(End())
    for path in spool.folder.iterdir():
        os.utime(path, (identity.created, identity.created))
    return spool


def listed(*options):
    return [Path(run["path"]).name[16:-5] for run in cli_json("clean", *options)["runs"]]


def left():
    return sorted(name[16:-5] for name in os.listdir("runs"))


@pytest.fixture
def three_runs():
    for name, days_old in (("new", 0), ("middle", 3), ("old", 30)):
        make(name, days_old)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--keep", 1], ["middle", "old"]),
        (["--keep", 3], []),
        (["--older-than", "7d"], ["old"]),
        (["--older-than", "2 Days"], ["middle", "old"]),
        (["--max-size", "25KB"], ["old"]),
        (["--keep", 2, "--older-than", "1h"], ["middle", "old"]),
    ],
)
def test_it_lists_what_is_beyond_a_limit_and_removes_it_only_when_told(
    three_runs, options, expected
):
    assert listed(*options) == expected
    assert len(left()) == 3
    cli("clean", *options, "--yes")
    assert left() == sorted({"new", "middle", "old"} - set(expected))


def test_a_job_that_may_be_running_stays():
    make("just_wrote", 0, has_ended=False)
    make("killed_long_ago", 9, has_ended=False)
    frozen = make("frozen", 9, has_ended=False)
    progress.ProgressFile(record := frozen.folder / f"{frozen.writer.name}.progress")
    os.utime(record, (0, 0))
    assert "2 runs whose job may still be running" in cli("clean", "--keep", 0, "--yes")
    assert left() == ["frozen", "just_wrote"]


def test_what_is_not_a_run_stays():
    outside = make("outside", 9).folder.parents[1].rename("elsewhere")
    Path("runs", "20200101-000000-link-0000").symlink_to(outside.absolute())
    Path("runs/checkpoints/spools").mkdir(parents=True)
    Path("runs/site").mkdir()
    Path("runs/site/manifest.json").write_text('{"name": "my app"}')
    make("copied", 9).folder.parents[1].rename("runs/results")
    Path("runs/results/manifest.json").unlink()
    newer = make("newer", 9).folder.parents[1] / "manifest.json"
    newer.write_text(json.dumps({"format": 99}))
    before = sorted(Path().rglob("*"))
    cli("clean", "--keep", 0, "--yes")
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "name a limit"),
        (["--older-than", "7"], "not an age"),
        (["--older-than", "3M"], "not an age"),
        (["--max-size", "50"], "needs a unit"),
        (["s3://bucket/runs", "--keep", 1], "not a URL"),
    ],
)
def test_an_unclear_limit_is_refused(three_runs, options, cause):
    with pytest.raises(click.UsageError, match=cause):
        cli("clean", *options, "--yes")
    assert len(left()) == 3


def test_a_run_is_not_taken_for_a_directory_of_runs():
    with pytest.raises(distlog.RunError, match="is a run"):
        cli("clean", make("one", 9).folder.parents[1], "--keep", 0, "--yes")


def test_a_long_job_is_as_old_as_its_last_event_though_it_was_merged_early():
    spool = make("long", 9)
    manifest = spool.folder.parents[1] / "manifest.json"
    cli("merge")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"last_time": 1}))
    assert listed("--older-than", "7d") == ["long"]
    spool.emit(End())
    assert listed("--older-than", "7d") == []


def test_a_disk_with_no_locks_is_cleaned_too(monkeypatch):
    spool = make("ended", 9)
    (spool.folder / f"{spool.writer.name}.progress").touch()
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    assert listed("--keep", 0) == ["ended"]


def copied_run(number=2):
    run = Path(shutil.copytree(STORED / f"format-{number}", f"runs/copy-{number}"))
    return run, next((run / "spools").iterdir())


def everything_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*")}


def test_all_that_distlog_writes_in_a_run_goes():
    copied_run(1)
    run, spools = copied_run(2)
    cli("report", run)
    for exporter in ("perfetto", "parquet", "dataset", "tensorboard"):
        cli("export", run, "--to", exporter)
    (run / ".merge-k1ll3d_x/unfinished").mkdir(parents=True)
    (run / ".merge-k1ll3d_x/small.jsonl").touch()
    (run / ".manifest.json.0123abcd").touch()
    (spools / ".a0-rx-p1-abcdef.memory.0123abcd").touch()
    assert "Removed 2 runs" in cli("clean", "--keep", 0, "--yes")
    assert everything_in("runs") == set()


def test_a_user_s_own_files_in_a_run_stay_and_are_not_counted():
    run, spools = copied_run()
    size_bytes = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    folder = f"spools/{spools.name}"
    files = ["notes.md", "model/manifest.json", "exports/plot.png", "exports/parquet/mine.parquet"]
    files += [f"{folder}/notes.txt", f"{folder}/a0-r0-p1-abcdef.bulk-000000.jsonl.bak"]
    for name in files:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    (run / "empty").mkdir()
    [removed] = cli_json("clean", "--keep", 0, "--yes")["runs"]
    assert removed["size_bytes"] == size_bytes
    assert set(removed["kept"]) == {*files, "empty", "model"} - {"model/manifest.json"}
    folders = {"empty", "model", "exports", "exports/parquet", "spools", folder}
    assert everything_in(run) == {*files, *folders}
    with pytest.raises(distlog.RunError, match="holds no distlog run"):
        cli("show")


@pytest.mark.parametrize("name", ["spools", "spools/34be70ed", "job.log"])
def test_no_link_in_a_run_is_followed(name):
    run, _ = copied_run()
    Path("elsewhere").mkdir()
    (run / name).symlink_to((run / name).rename("elsewhere/moved").absolute())
    before = everything_in("elsewhere")
    cli("clean", "--keep", 0, "--yes")
    assert everything_in("elsewhere") == before
    assert (run / name).is_symlink() and not (run / "events.parquet").exists()


def test_a_removal_that_fails_leaves_a_run_and_the_others_go(three_runs, monkeypatch):
    failures, unlink = [OSError(errno.EIO, "Input/output error")], os.unlink

    def failing_once(*arguments, **options):
        if failures:
            raise failures.pop()
        unlink(*arguments, **options)

    monkeypatch.setattr(os, "unlink", failing_once)
    output = cli("clean", "--keep", 1, "--yes")
    assert "Input/output error" in output and "Removed 1 run " in output
    assert left() == ["middle", "new"]
    assert listed("--keep", 1) == ["middle"]
