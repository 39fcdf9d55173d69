"""Things that scripts do give the same result with distlog on and off."""

import csv
import io
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from agents import verdict
from launching import JOBS, alarms, cli, cli_json, forked, messages, python, script, torchrun

import distlog
from distlog.testing import run_ranks

AWKWARD = JOBS / "awkward.py"
pytestmark = pytest.mark.whole_exit


@pytest.mark.parametrize(
    ("case", "result", "lines"),
    [
        ("meter_in_a_log_line", "mean 2.0", ["mean 2.0"]),
        ("joins_every_thread", "joined", []),
        ("garbage_in_threads", "ended with 0 surprises and the threshold 1", []),
        ("inspects_arguments", "True", []),
        ("mixes_in_a_call", "0.0", []),
        ("trains_a_scripted_model", "[[1.0, 1.0]]", []),
        ("exit_as_attribute", "SystemExit(3)", []),
        ("closes_descriptors", "0 stray bytes", ["helper starts", "helper has opened 600 files"]),
    ],
)
def test_the_result_is_that_without_distlog(case, result, lines, capfd):
    run = forked(AWKWARD, case, ranks=1, timeout=20)
    assert f"RESULT 0 {result}\n" in capfd.readouterr().out
    assert messages(run) == lines
    assert alarms(run) == []


def test_every_short_lived_writer_is_recorded():
    run = forked(AWKWARD, "short_lived_writers", ranks=1)
    assert messages(run) == [f"worker {index} opens its shard" for index in range(40)]


def test_a_rank_that_closes_and_reuses_every_descriptor_keeps_its_files_and_its_record():
    job = script("""
        import os, pathlib, sys, time, distlog
        from distlog.integrations.process import watchdog
        distlog.init(upload="copy", level="bogus")
        print("before", flush=True)
        with watchdog._running[0].looking:  # no thread can keep a file that it is just reading
            os.closerange(2, 4096)
        os.mkdir("own")
        files = [open(f"own/{n}", "w") for n in range(700)]
        distlog.step(1)
        distlog.watch("no module")  # gets a notice
        print("after", flush=True)
        time.sleep(1)
        for file in files:
            file.write("mine")
    """)
    python(job).wait()
    assert {path.read_text() for path in Path("own").iterdir()} == {"mine"}
    assert messages(distlog.load()) == ["before", "after"]


def test_what_distlog_replaces_still_acts_as_a_builtin():
    source = script("""
        import os, pickle, sys, threading, distlog
        distlog.event("open")
        class Holder:
            write, fileno, exit = sys.stdout.write, sys.stdout.fileno, os._exit
        holder = Holder()
        holder.write(f"{holder.fileno()} {sys.exit!r} {len(threading.enumerate())}\\n")
        print([pickle.loads(pickle.dumps(f)) is f for f in (sys.exit, os._exit)], flush=True)
        try:
            os.wait()
        except ChildProcessError:
            print("no child", flush=True)
        holder.exit(0)
    """)
    on, off = python(source, DISTLOG_UPLOAD="copy"), python(source, DISTLOG=None)
    assert on.wait(timeout=30).stdout == off.wait().stdout


def test_the_last_redraw_outlives_a_kill():
    run = forked(AWKWARD, "killed_in_a_progress_bar", check=False)
    assert messages(run, rank=1) == ["batch 41/100"]


def test_an_unfinished_line_outlives_a_kill_with_no_launcher_and_holds_no_secret():
    source = "import os, distlog\ndistlog.step(3)\nprint('whole')\n"
    source += "print('loading', os.environ['A_TOKEN'], end=' ...')\nos.kill(os.getpid(), 9)"
    python(script(source), A_TOKEN="hunter22").wait(code=-signal.SIGKILL)
    assert messages(distlog.load(), step=3) == ["whole", "loading <redacted> ..."]
    assert not any(b"hunter22" in p.read_bytes() for p in Path("runs").rglob("*") if p.is_file())


def test_a_finished_line_is_not_recorded_again_after_a_kill():
    def job():
        print("one", "line")
        os.kill(os.getpid(), signal.SIGKILL)

    assert messages(run_ranks(job, 1, check=False)) == ["one line"]


def test_nothing_is_recorded_between_a_line_and_its_newline():
    """Another rank's line could get in there."""

    class Console(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            seen.append(any(b'"whole"' in p.read_bytes() for p in Path("runs").rglob("*.jsonl")))
            return len(data)

    def job():
        from distlog.integrations.logs import console

        sys.stdout = io.TextIOWrapper(Console(), write_through=True)
        console._stdout.attach(sys.stdout)
        print("whole")
        assert seen == [False, False]

    seen = []
    assert messages(run_ranks(job, 1)) == ["whole"]


def test_a_secret_is_taken_out_when_it_is_decoded_or_escaped(monkeypatch):
    monkeypatch.setenv("DB_URL", "postgres://me:s3cr%40t-w0rd@db/x")
    monkeypatch.setenv("API_TOKEN", "back\\slash-9f8e7d")
    run = forked(AWKWARD, "prints_its_settings", ranks=1)
    assert messages(run) == ["{'password': '<redacted>', 'token': '<redacted>'}"]
    stored = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert b"t-w0rd" not in stored and b"9f8e7d" not in stored


@pytest.mark.parametrize("word", ["stdout", "message", "uncaught", "redact", "source"])
def test_a_secret_that_is_one_of_distlogs_words_leaves_its_fields_alone(word, monkeypatch):
    def job():
        print("it is", word)
        raise ValueError(word)

    monkeypatch.setenv("DB_PASSWORD", word)
    run = run_ranks(job, 1, check=False)
    expected = {"level": "INFO", "message": "it is <redacted>", "source": "stdout"}
    assert [event.data for event in run.events("log")] == [expected]
    assert run.events("job.exception")[0].data["origin"] == "uncaught"
    assert [finding.summary[-22:] for finding in run.findings] == ["ValueError: <redacted>"]


def test_printed_text_stays_text():
    run = forked(AWKWARD, "prints_user_text", ranks=1)
    table = cli("sql", "--csv", "SELECT message AS \"=a\", -1 AS n, '-2.5' AS t FROM logs")
    assert list(csv.reader(io.StringIO(table)))[:3] == [
        ["'=a", "n", "t"],
        ["'=1+2", "-1", "-2.5"],
        ["'@SUM(A1)", "-1", "-2.5"],
    ]
    logs, events = cli("logs", "--json"), cli("events", "--kind", "log")
    assert not {"\x9b", "\u202e"} & set(logs + events + cli("logs"))
    assert [json.loads(line)["text"] for line in logs.splitlines()] == messages(run)


@pytest.mark.slow
def test_a_log_too_long_to_merge_in_time_still_ends_with_its_verdict():
    job = torchrun(AWKWARD, "floods_then_fails", DISTLOG_EXIT_SECONDS=30).wait(code=1)
    assert verdict(job).count("raised before the first step: ValueError: the last row") == 1
    next(Path("runs").glob("*/events.parquet")).unlink()
    assert "the last row is empty" in cli("doctor", code=1)
    checked = {check["code"]: check for check in cli_json("doctor", code=1)["checked"]}
    assert checked["feature_order"]["outcome"] == "unknown"
    assert "not merged yet" in checked["feature_order"]["reason"]
    assert not list(Path("runs").glob("*/events.parquet"))


def test_only_one_module_asks_for_other_threads_frames():
    files = Path(distlog.__file__).parent.rglob("*.py")
    asking = [file.name for file in files if "sys._current_" in file.read_text()]
    assert asking == ["other_threads.py"]
