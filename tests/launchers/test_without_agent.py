"""Real ranks that only have variables, and plain Python."""

import time
from pathlib import Path

import psutil
import pytest
from agents import verdict
from launching import JOBS, cli_json, free_port, python, script, until

import distlog

pytestmark = pytest.mark.slow


def two_ranks(fault, **variables):
    meeting = {"WORLD_SIZE": 2, "MASTER_PORT": free_port(), "DISTLOG_EXIT_SECONDS": 60}
    ranks = [python(JOBS / "scheduled.py", fault, RANK=r, **meeting, **variables) for r in range(2)]
    return [rank.wait(None) for rank in ranks]


def watchers_have_ended():
    """Those of this test, which run in its folder."""
    found = psutil.process_iter(["cwd", "cmdline"])
    commands = (p.info["cmdline"] or () for p in found if p.info["cwd"] == str(Path.cwd()))
    return not any("distlog.node.watcher" in " ".join(command) for command in commands)


def test_if_rank_0_is_killed_its_watcher_gives_the_verdict():
    first, second = two_ranks("is-killed", AT_FAULT=0)
    until(watchers_have_ended)
    assert "killed: rank 0" in verdict(first) and "at step 7" in verdict(first)
    assert (first.stderr + second.stderr).count("distlog: next:") == 1
    assert [(f.code, f.ranks, f.step) for f in distlog.load().findings] == [("killed", [0], 7)]


def test_ranks_that_end_with_os_exit_were_not_killed():
    first, _ = two_ranks("leaves-at-once")
    until(watchers_have_ended)
    assert (cli_json("show")["status"], distlog.load().findings) == ("succeeded", [])
    assert first.stderr.count("distlog: next:") == 1


def test_a_plain_process_has_its_own_start_and_duration():
    before = time.time()
    job = script("""
        import time
        print(time.time())
        time.sleep(1.5)
        import distlog
        distlog.event("late")
        time.sleep(0.5)
    """)
    first_line = float(python(job).wait().stdout)
    summary = cli_json("show")
    assert before - 0.1 < summary["started"] < first_line + 0.1
    assert 2 < summary["duration_seconds"] < time.time() - before + 0.1


def test_sigterm_to_a_plain_process_is_a_stop_from_outside_unless_it_is_handled():
    job = script("""
        import os, signal, sys, distlog
        if sys.argv[1] == "handled":
            signal.signal(signal.SIGTERM, lambda *_: None)
        distlog.step(3)
        os.kill(os.getpid(), signal.SIGTERM)
    """)
    python(job, "fatal").wait(-15)
    [finding] = distlog.load().findings
    assert "from outside by SIGTERM at step 3" in finding.summary
    python(job, "handled").wait()
    assert (cli_json("show")["status"], distlog.load().findings) == ("succeeded", [])
