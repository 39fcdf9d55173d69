"""The commands, on good runs and on bad input."""

import json
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from launching import BIN, Job, cli, cli_json, python

import distlog
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow

READERS = ("runs", "show", "logs", "events", "evictions", "merge")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    def job(rank):
        for step in range(3):
            distlog.step(step)
            print(f"step {step} [bold]é")
        logging.getLogger("app").error("only rank %d", rank)
        distlog.event("wide", text="x" * 300_000)

    return run_ranks(job, 2, dir=tmp_path_factory.mktemp("recorded")).path


@pytest.fixture
def run(recorded):
    """A copy that is not merged yet."""
    merged = shutil.ignore_patterns("events.parquet", "job.log")
    return shutil.copytree(recorded, Path("runs", recorded.name), ignore=merged)


def refusal(*arguments):
    job = Job(BIN / "distlog", *arguments, DISTLOG=None).wait(code=2)
    [line] = job.stderr.splitlines()
    assert not job.stdout
    return line


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--rank", "1", "--level", "error"], ["only rank 1"]),
        (["--step", "1"], ["step 1 [bold]é"]),
        (["--step", "1-", "--grep", r"^step \d"], ["step 1 [bold]é", "step 2 [bold]é"]),
        (["--grep", "rank 0"], ["only rank 0"]),
    ],
)
def test_logs_are_filtered(run, options, expected):
    lines = cli("logs", *options).splitlines()
    assert len(lines) == len(expected) and all(map(str.endswith, lines, expected))


def test_events_are_json_lines_with_rank_sets(run):
    first = json.loads(cli("events", "--kind", "log").splitlines()[0])
    assert first.keys() >= {"time", "attempt", "ranks", "step", "kind", "data"}
    assert (first["ranks"], first["step"], first["data"]["level"]) == ([0, 1], 0, "INFO")


def test_runs_lists_the_run(run):
    assert [listed["id"] for listed in cli_json("runs")["runs"]] == [run.name]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "nowhere"], "nowhere is neither a run"),
        (["show", "~nobody-here/x"], "is neither a run"),
        (["plan", "empty"], "empty holds no distlog run"),
        (["runs", "empty"], "empty holds no distlog run"),
        (["logs", "--rank", "5"], "no rank 5"),
        (["logs", "--step", "x"], "not a step"),
        (["logs", "--grep", "("], "--grep"),
        (["shwo"], "No such command"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, cause):
    Path("empty").mkdir()
    assert cause in refusal(*arguments)


def test_the_help_has_every_command_once_under_a_question():
    sections = re.findall(r"^(\w.*\?)\n((?:  .*\n)+)", cli("--help"), re.MULTILINE)
    listed = {question: re.findall(r"^  (\w+)", rows, re.MULTILINE) for question, rows in sections}
    assert "doctor" in listed["Why did it fail or hang?"]
    modules = Path(distlog.__file__).with_name("cli").glob("*.py")
    commands = [path.stem for path in modules if "@click.command(" in path.read_text()]
    assert sorted(name for names in listed.values() for name in names) == sorted(commands)


def test_with_no_runs_the_line_says_how_to_make_one():
    assert "DISTLOG=1" in refusal("show")


def test_a_newer_format_is_refused_and_left_alone(run):
    (run / "manifest.json").write_text('{"format": 99}')
    assert "format 99" in refusal("merge")
    assert (run / "manifest.json").read_text() == '{"format": 99}'


@pytest.mark.parametrize("folder", ["a b", 'it\'s "x"', "[ab]*?{c}", "rank=3", "é\\%s"])
def test_any_path_works(run, folder):
    moved = shutil.move(run.parent, folder)
    assert all(cli(command, moved) for command in READERS)
    assert cli_json("show", moved)["complete"]


def test_a_read_only_run_is_merged_in_the_cache(run):
    for path in [run, *run.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)
    # root writes anywhere, unless it gives that up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    job = Job(*unprivileged, BIN / "distlog", "logs", DISTLOG=None).wait()
    assert "only rank 1" in job.stdout and not (run / "events.parquet").exists()


def test_merge_completes_a_run_from_another_node_s_directory(run):
    other = shutil.copytree(run.parent, "other")
    for path in run.rglob("a0-r1-*"):
        path.unlink()
    assert cli_json("show")["missing_ranks"] == [1]
    cli("merge", "runs", other)
    assert cli_json("show")["complete"]


def test_a_damaged_merge_gets_one_line_whose_advice_works(run):
    cli("merge")
    parquet = run / "events.parquet"
    content = parquet.read_bytes()
    parquet.write_bytes(content[:4] + bytes(len(content) - 12) + content[-8:])
    [line] = Job(BIN / "distlog", "show").wait(code=2).stderr.splitlines()
    assert "`distlog merge RUN`" in line
    cli("merge")
    assert "only rank 1" in cli("logs")


def test_a_closed_pipe_ends_a_command_quietly(run):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([BIN / "distlog", "events"], **pipes) as reader:
        reader.stdout.close()
        assert reader.stderr.read() == b""


def test_text_that_the_terminal_cannot_show_is_escaped(run):
    job = Job(BIN / "distlog", "logs", DISTLOG=None, PYTHONIOENCODING="ascii").wait()
    assert r"[bold]\xe9" in job.stdout


def test_reading_needs_no_torch_and_records_no_run(run):
    code = f"""if True:
        import contextlib, sys
        sys.modules["torch"] = None
        from distlog.cli import main
        for sys.argv[1:] in [[command] for command in {READERS}]:
            try:
                main()
            except SystemExit as end:
                assert not end.code
    """
    assert "only rank 1" in python("-c", code).wait().stdout
    assert list(run.parent.iterdir()) == [run]
