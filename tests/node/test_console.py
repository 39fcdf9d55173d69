"""The merged console, native output, and following a running job."""

from pathlib import Path

import pytest
from agents import COUNTING, halfway, lines
from launching import (
    BIN,
    Job,
    messages,
    script,
    torchrun,
    until,
)

import distlog

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_job_outlives_its_test")]

TALKATIVE = """
    import logging, os, sys, time, traceback
    rank = int(os.environ["RANK"])
    open(f"ready-{rank}", "w").close()
    while not all(os.path.exists(f"ready-{peer}") for peer in range(2)):
        time.sleep(0.01)
    print("same everywhere")
    print(f"loss 0.{rank + 5} on cuda{rank}")
    logging.warning("from logging")
    os.write(2, b"from native code\\n")

    def own(depth):
        return own(depth - 1) if depth else {}[f"key of {'ab'[rank]}"]

    try:
        own(rank)
    except KeyError:
        traceback.print_exc()
"""


def test_the_merged_console_is_one_stream_and_the_record_keeps_every_line():
    job = torchrun(script(TALKATIVE), DISTLOG_CONSOLE="merged").wait()
    shown = job.stdout.splitlines()
    assert {"[0-1] same everywhere", "[0-1] loss {0.5|0.6} on cuda{0|1}"} <= set(shown)
    assert shown.count("[0-1] WARNING: from logging") == 1
    assert "from native code" in job.stdout
    assert "same everywhere" not in job.stderr
    starts = [number for number, line in enumerate(shown) if "Traceback" in line]
    ends = [number for number, line in enumerate(shown) if "KeyError: " in line]
    assert len(starts) == len(ends) == 2
    for start, end in zip(starts, ends, strict=True):
        assert len({line[:3] for line in shown[start : end + 1]}) == 1
    run = distlog.load()
    assert "loss 0.6 on cuda1" in messages(run, rank=1)
    assert "loss {0.5|0.6} on cuda{0|1}" in (run.path / "job.log").read_text()


def test_under_tee_each_line_is_recorded_once_native_or_not():
    job = torchrun("--tee=3", script(TALKATIVE)).wait()
    assert "[default1]:same everywhere" in job.stdout
    events = distlog.load().events("log", rank=1)
    assert [e.data["message"] for e in events if e.data["source"] == "native"] == [
        "from native code"
    ]
    assert sum("from logging" in event.data["message"] for event in events) == 1


def test_under_tee_a_forked_child_s_first_line_is_recorded_once():
    source = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=print, args=["first", "line"])
        child.start()
        child.join()
    """
    torchrun("--tee=3", script(source), ranks=1).wait()
    assert messages(distlog.load()) == ["first line"]


def test_logs_follows_a_running_job_to_its_end():
    job = torchrun(COUNTING)
    halfway()
    follower = Job(BIN / "distlog", "logs", "-f", "--rank", "1")
    until(lambda: "line 99 of rank 1" in follower.stdout)
    Path("go").touch()
    job.wait()
    followed = follower.wait().stdout.splitlines()
    assert [line.partition("INFO")[2].strip() for line in followed] == lines(1)
