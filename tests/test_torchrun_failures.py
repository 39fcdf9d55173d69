"""Real torchrun agents: their console, their signals, and their node processes in trouble."""

import contextlib
import os
import shutil
import signal
import socket
import threading
from pathlib import Path

import psutil
import pytest
from launching import (
    BIN,
    JOBS,
    Job,
    alarms,
    cli,
    cli_json,
    messages,
    script,
    torchrun,
    two_nodes,
    until,
)

import distlog
from distlog.store import layout
from distlog.store.reader import Follower
from distlog.transport.collector import Collector
from distlog.transport.shipper import Shipper

COUNTING, DDP = JOBS / "counting.py", JOBS / "ddp_faults.py"
APART = ({"DISTLOG_DIR": "node0"}, {"DISTLOG_DIR": "node1"})


@pytest.fixture(autouse=True)
def no_job_outlives_its_test():
    before = set(psutil.Process().children(recursive=True))
    yield
    for process in set(psutil.Process().children(recursive=True)) - before:
        with contextlib.suppress(psutil.Error):
            process.kill()


def lines(rank, count=200):
    return [f"line {number} of rank {rank}" for number in range(count)]


def verdict(job):
    said = (line[8:] for line in job.stderr.splitlines() if line.startswith("distlog:"))
    return " ".join(" ".join(said).split())


def halfway():
    until(lambda: Path("halfway-0").exists() and Path("halfway-1").exists())


def node_process(job):
    def find():
        for child in psutil.Process(job.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "distlog.runtime.node" in " ".join(child.cmdline()):
                    return child

    return until(find)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def has_arrived(directory, text):
    return any(text.encode() in path.read_bytes() for path in Path(directory).rglob("*.jsonl"))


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
    job.process.send_signal(stop)
    assert f"stopped from outside by {stop.name}" in verdict(job.wait(code=1))
    run = distlog.load()
    assert [(finding.code, finding.ranks) for finding in alarms(run)] == [("killed", [])]
    assert messages(run, rank=1) == lines(1, 100)


def test_a_job_killed_with_its_launcher_keeps_its_lines_and_says_so():
    job = torchrun(COUNTING)
    halfway()
    family = psutil.Process(job.process.pid).children(recursive=True)
    job.process.send_signal(signal.SIGSTOP)
    job.kill()
    until(lambda: not any(map(is_alive, family)))
    run = distlog.load()
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0, 100), lines(1, 100)]
    assert [(f.code, f.ranks) for f in alarms(run)] == [("killed", []), ("incomplete", [0, 1])]


def test_ranks_with_different_plans_are_told_on_the_console():
    job = torchrun(JOBS / "faults.py", "swapped_plans").wait()
    assert verdict(job).count("plan_mismatch: the ranks applied different plans") == 2
    first = distlog.load().findings[0]
    assert (first.code, first.tables) == ("plan_mismatch", ["t_item", "t_user"])


def test_a_restart_on_two_nodes_is_one_run_with_two_attempts():
    jobs = two_nodes("--max-restarts=1", COUNTING, rendezvous="c10d", variables=APART)
    halfway()
    [first] = [
        process
        for job in jobs
        for process in psutil.Process(job.process.pid).children()
        if process.environ().get("RANK") == "1"
    ]
    first.kill()
    until(lambda: sum(job.stdout.count("line 99 ") for job in jobs) == 4)
    Path("go").touch()
    for job in jobs:
        job.wait()
    [run] = [r for r in map(distlog.load, ["node0", "node1"]) if r.events("job.end")]
    for rank in (0, 1):
        assert messages(run, rank=rank, attempt=0) == lines(rank, 100)
        assert messages(run, rank=rank, attempt=1) == lines(rank)
    assert [(f.code, f.severity, f.ranks) for f in alarms(run)] == [("killed", "warning", [1])]


def test_shipping_resumes_after_both_node_processes_are_killed():
    jobs = two_nodes(COUNTING, variables=APART)
    until(lambda: has_arrived("node0", "line 99 of rank 1"))
    for job in jobs:
        node_process(job).kill()
    Path("go").touch()
    until(lambda: has_arrived("node0", "line 199 of rank 0"))
    for job in jobs:
        job.wait()
    cli("merge", "node0", "node1")  # a busy host may not start two processes within the deadline
    run = distlog.load("node0")
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0), lines(1)]
    assert not alarms(run)


def test_a_frozen_collector_costs_nothing_that_a_merge_cannot_add():
    jobs = two_nodes(COUNTING, variables=[{**own, "DISTLOG_EXIT_SECONDS": 2} for own in APART])
    until(lambda: has_arrived("node0", "line 99 of rank 1"))
    collector = node_process(jobs[0])
    collector.suspend()
    Path("go").touch()
    for job in jobs:
        job.wait()
    assert not collector.is_running()
    assert "distlog merge" in verdict(jobs[1])
    assert [(f.code, f.ranks) for f in distlog.load("node0").findings] == [("incomplete", [1])]
    assert "complete." in cli("merge", "node0", "node1")
    assert messages(distlog.load("node0"), rank=1) == lines(1)


@pytest.mark.parametrize("off", [0, 1])
def test_a_node_with_distlog_off_is_missing_and_harms_nobody(off):
    Path("go").touch()
    variables = [{"DISTLOG": int(node != off)} for node in (0, 1)]
    for job in two_nodes(COUNTING, variables=variables):
        job.wait()
    assert cli_json("show")["missing_ranks"] == [off]
    assert messages(distlog.load(), rank=1 - off) == lines(1 - off)


def test_a_rank_stuck_on_another_node_is_blamed_before_it_has_stalled():
    jobs = two_nodes(DDP, "stuck", variables=[{**own, "TIMEOUT": 8} for own in APART])
    assert "rank 1 stayed outside the collective" in verdict(jobs[0].wait(code=1))
    assert "in wait_for_a_lock" in verdict(jobs[0])


def test_a_clock_that_is_an_hour_ahead_does_not_move_the_blame():
    """Rank 1 fails first. Rank 0 then fails in a way that does not show it to be a victim."""
    skew = """
        import os, sys, time
        if "distlog.store.spool" in sys.modules or "distlog.runtime.node" in str(sys.orig_argv):
            real = time.time_ns
            time.time_ns = lambda: real() + 3600 * 10**9
            if spool := sys.modules.get("distlog.store.spool"):
                spool.time_ns = time.time_ns
    """
    Path("skew").mkdir()
    script(skew, "skew/sitecustomize.py")
    source = """
        import os, pathlib, time
        while not os.path.exists("go"):
            time.sleep(0.05)
        if os.environ["RANK"] == "1":
            pathlib.Path("failed").touch()
            raise ValueError("the cause")
        while not os.path.exists("failed"):
            time.sleep(0.05)
        time.sleep(1)
        raise KeyError("the effect")
    """
    path = os.pathsep.join(["skew", os.environ.get("PYTHONPATH", "")])
    jobs = two_nodes(script(source), variables=(APART[0], {**APART[1], "PYTHONPATH": path}))
    until(lambda: has_arrived("node0", "job.clock"))
    Path("go").touch()
    for job in jobs:
        assert "error: crash: rank 1 " in verdict(job.wait(code=1))
    assert distlog.load("node0").events("job.clock")[0].data["offset_us"] < -3500e6


class Link:
    """A loopback TCP proxy that can be cut."""

    def __init__(self, target):
        self.up, self.refused = True, 0
        self._target, self._sockets = target, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                if not self.up:
                    self.refused += 1
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.up = False
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_shipping_resumes_over_a_link_that_was_cut_and_past_a_malformed_batch():
    def job():
        from torch.distributed import TCPStore

        run, listener = distlog.load().path, socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        collector = Collector(Path("far", run.name), 1 << 30, 1)
        arguments = (listener.fileno(), *address)
        threading.Thread(target=collector.serve, args=arguments, daemon=True).start()
        link = Link(address)
        shipper = Shipper(run.name, layout.folders(run)[0], link.listener.getsockname(), int)
        shipper.start()
        for number in range(300):
            distlog.event("n", text=f"number {number}")
            if number == 100:
                until(lambda: has_arrived("far", "number 100"))
                link.cut()
            if number == 200:
                until(lambda: link.refused)
                TCPStore(*address, wait_for_workers=False).queue_push("inbox", b"\xc1garbage")
                link.up = True
        shipper.finishing.set()
        until(lambda: shipper.delivered)
        os._exit(0)  # the collector's thread never returns

    run = distlog.testing.run_ranks(job, 1)
    arrived = Follower(Path("far", run.path.name)).poll()
    texts = [line.data["text"] for _, line in arrived if line.kind == "n"]
    assert texts == [f"number {number}" for number in range(300)]


def test_a_directory_that_cannot_be_written_costs_one_warning_and_one_count():
    Path("go").touch()
    job = torchrun(COUNTING, DISTLOG_DIR="go/runs").wait()
    assert sorted(job.stdout.splitlines()) == sorted(lines(0) + lines(1))
    assert verdict(job).count("cannot write") == verdict(job).count("ranks dropped 40") == 1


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
