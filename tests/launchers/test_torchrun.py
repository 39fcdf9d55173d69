"""Real torchrun agents: their verdicts, their signals and their disk."""

import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from agents import COUNTING, DDP, halfway, is_alive, lines, node_process, verdict
from launching import (
    JOBS,
    alarms,
    cli_json,
    messages,
    script,
    torchrun,
    until,
)
from made_up import MadeUp

import distlog

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_job_outlives_its_test")]


def test_the_console_ends_with_the_error_that_a_slow_clean_up_hid():
    job = torchrun(DDP, "slow_cleanup", TIMEOUT=3).wait(code=1)
    assert "raised at step 3: ValueError: bad record on rank 1" in verdict(job)
    assert "Victims: rank 0" in verdict(job)
    assert job.stderr.splitlines()[-1].startswith("distlog: next: distlog doctor")


def test_an_error_before_init_process_group_is_the_cause():
    job = script("import os, time\nassert os.environ['RANK'] != '2', 'no config'\ntime.sleep(60)")
    torchrun(job, ranks=3).wait(code=1)
    [finding] = alarms(distlog.load())
    assert (finding.code, finding.ranks, finding.step) == ("crash", [2], None)


def test_a_rank_that_is_stopped_before_its_python_is_up_leaves_no_gap():
    late = '[ $RANK = 0 ] || exec sleep 60; exec python -c "raise ValueError"'
    torchrun("--no-python", "sh", "-c", late).wait(code=1)
    assert [(finding.code, finding.ranks) for finding in alarms(distlog.load())] == [("crash", [0])]


def test_a_rank_that_is_stopped_as_it_opens_its_first_segment_leaves_no_gap():
    made = MadeUp().raises(0, "no config")
    [segment] = made.folder.glob("a0-r1-*")
    segment.write_bytes(b"")
    made.exits(1, -signal.SIGTERM, stopped_by_launcher=True, segment_bytes={segment.name: 0})
    assert made.alarms() == [("crash", [0])]


@pytest.mark.every_torch
def test_a_hang_is_told_while_it_lasts_and_outranks_the_signal_that_ends_it():
    job = torchrun(DDP, "stuck", DISTLOG_STALL_SECONDS=2)
    until(lambda: "at step 3: rank 1 stayed outside" in verdict(job))
    assert "in wait_for_a_lock" in verdict(job)
    job.process.terminate()
    job.wait(code=1)
    assert [(f.code, f.ranks, f.step) for f in alarms(distlog.load())] == [("hang", [1], 3)]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_job_stopped_from_outside_blames_no_rank(stop):
    job = torchrun(COUNTING)
    halfway()
    node_process(job)
    job.process.send_signal(stop)
    assert f"stopped from outside by {stop.name}" in verdict(job.wait(code=1))
    run = distlog.load()
    assert [(finding.code, finding.ranks) for finding in alarms(run)] == [("killed", [])]
    assert messages(run, rank=1) == lines(1, 100)


def test_a_job_killed_with_its_launcher_keeps_its_lines_and_says_so():
    job = torchrun(COUNTING)
    halfway()
    node_process(job)
    family = psutil.Process(job.process.pid).children(recursive=True)
    job.kill()
    until(lambda: not any(map(is_alive, family)))
    run = distlog.load()
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0, 100), lines(1, 100)]
    assert [(f.code, f.ranks) for f in alarms(run)] == [("killed", []), ("incomplete", [0, 1])]


def test_ranks_with_different_plans_are_told_on_the_console():
    lingering = """
        import os, runpy, sys, time
        try:
            del sys.argv[0]
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            while not os.path.exists("go"):
                time.sleep(0.05)
    """
    job = torchrun(script(lingering), JOBS / "faults.py", "swapped_plans")
    until(lambda: "plan_mismatch" in verdict(job), timeout=180)
    Path("go").touch()
    job.wait(code=None)  # older TorchRec notices
    assert verdict(job).count("plan_mismatch: the ranks applied different plans") == 2
    first = distlog.load().findings[0]
    assert (first.code, first.tables) == ("plan_mismatch", ["t_item", "t_user"])


def test_a_directory_that_cannot_be_written_costs_one_warning_and_one_count():
    Path("go").touch()
    job = torchrun(COUNTING, DISTLOG_DIR="go/runs").wait()
    assert sorted(job.stdout.splitlines()) == sorted(lines(0) + lines(1))
    [dropped] = re.findall(r"ranks dropped (\d+) events", verdict(job))
    # The ranks print 400 lines, and each has a few events of distlog's.
    assert verdict(job).count("cannot write") == 1 and 400 < int(dropped) < 420


def test_a_deleted_run_still_gets_its_verdict():
    Path("fail-1").touch()
    job = torchrun(COUNTING)
    halfway()
    shutil.move("runs", "doomed")
    shutil.rmtree("doomed")
    until(lambda: "was deleted" in job.stderr)
    Path("go").touch()
    assert "ValueError: rank 1 fails on order" in verdict(job.wait(code=1))
    assert verdict(job).count("was deleted") == 1
    assert cli_json("show")["exit_codes"]["1"] == 1


def test_no_secret_reaches_the_run():
    source = """
        import os, sys
        print(os.environ["HF_TOKEN"], os.environ["SSH_PRIVATE_KEY"], sys.argv)
        os.write(2, os.environ["DATABASE_URL"].encode() + b"\\n")
        raise ValueError(os.environ["HF_TOKEN"])
    """
    secrets = {
        "HF_TOKEN": "/hunter2a",
        "SSH_PRIVATE_KEY": "hunter2b\nhunter2c",
        "DATABASE_URL": "postgres://me:hunter2d@db/clicks",
        "NCCL_AUTH_TOKEN": "hunter2e",
    }
    torchrun("--tee=3", script(source), "--password", "hunter2f", ranks=1, **secrets).wait(code=1)
    assert "postgres://me:<redacted>@db/clicks" in messages(distlog.load())
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
