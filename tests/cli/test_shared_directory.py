"""The commands in a directory that a team shares, where some runs are another user's."""

import json
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from launching import cli

import distlog
from distlog.cli import distlog as commands

STORED = Path(__file__).parents[1] / "stored" / "format-2"
NOBODY = 65534
# Oldest first.
NAMES = MINE, READ_ONLY, PRIVATE_SPOOLS, PRIVATE = [
    f"2026010{day}-000000-{name}-0000"
    for day, name in enumerate(["mine", "readonly", "spools", "private"], 1)
]


@pytest.fixture
def team(monkeypatch):
    """The modes keep out the folders' owner too, so these tests do not need root."""
    with tempfile.TemporaryDirectory() as top:  # only its owner may enter pytest's folder
        runs = Path(top, "runs")
        for age, name in enumerate(NAMES):
            manifest = Path(shutil.copytree(STORED, runs / name), "manifest.json")
            identity = {"format": 2, "id": name, "name": name[16:-5], "created": 1e9 + age}
            manifest.write_text(json.dumps(identity))
        for path in [Path(top), runs, *runs.rglob("*")]:
            path.chmod(0o755)
        if os.geteuid() == 0:
            for path in [top, runs, runs / MINE, *(runs / MINE).rglob("*")]:
                os.chown(path, NOBODY, NOBODY)
        for path in [runs / READ_ONLY, *(runs / READ_ONLY).rglob("*")]:
            path.chmod(0o555)
        (runs / PRIVATE_SPOOLS / "spools").chmod(0)
        (runs / PRIVATE).chmod(0)
        # Python itself may lie where another user cannot import from it.
        warm = shutil.copytree(STORED, "warm/run", ignore=shutil.ignore_patterns("*.parquet"))
        for command in (["show", warm], ["runs", "warm"], ["clean", "warm", "--keep", 0]):
            cli(*command)
        cli("sql", warm, "FROM runs")
        monkeypatch.setenv("DISTLOG_DIR", str(runs))
        monkeypatch.setenv("XDG_CACHE_HOME", f"{top}/cache")
        monkeypatch.chdir(top)
        yield runs


def _invoke(arguments):
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    return CliRunner().invoke(commands, arguments, catch_exceptions=False).output


def as_member(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_invoke, list(map(str, arguments))).result()


def test_clean_removes_what_it_may_and_names_the_rest(team):
    before = sorted((team / READ_ONLY).rglob("*"))
    listed = json.loads(as_member("clean", "--keep", 0, "--json"))
    assert [Path(run["path"]).name for run in listed["runs"]] == [MINE]
    assert {Path(run["path"]).name for run in listed["skipped"]} == set(NAMES) - {MINE}
    output = as_member("clean", "--keep", 0, "--yes")
    assert f"Skipped {READ_ONLY}: you may not write there." in output
    assert f"Skipped {PRIVATE}: you may not read" in output
    assert output.splitlines()[-1].startswith("Removed 1 run of")
    assert sorted(os.listdir(team)) == NAMES[1:]
    assert sorted((team / READ_ONLY).rglob("*")) == before


def test_the_newest_run_is_the_newest_that_may_be_read(team):
    summary = json.loads(as_member("show", "--json"))
    assert (summary["id"], summary["status"], summary["events"]) == (READ_ONLY, "succeeded", 304)


@pytest.mark.parametrize("command", [["runs"], ["sql", "--all", "SELECT run FROM runs"]])
def test_a_list_of_runs_says_which_it_could_not_read(team, command):
    lines = as_member(*command).splitlines()
    for name in NAMES:
        [line] = [line for line in lines if name in line]
        assert ("Permission denied" in line) == (name in (PRIVATE, PRIVATE_SPOOLS))


def test_a_private_run_that_is_asked_for_is_refused(team):
    with pytest.raises(distlog.RunError, match="you may not read"):
        as_member("show", team / PRIVATE)
