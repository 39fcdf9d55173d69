"""Two real agents, whose node processes, link or clocks are in trouble."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path

import psutil
import pytest
from agents import (
    APART,
    COUNTING,
    DDP,
    halfway,
    has_arrived,
    is_alive,
    lines,
    node_process,
    verdict,
)
from collecting import start_collector
from launching import (
    BIN,
    Job,
    alarms,
    cli,
    cli_json,
    free_port,
    messages,
    script,
    two_nodes,
    until,
)

import distlog
from distlog.recording.torch_versions import queues_of
from distlog.store import layout
from distlog.store.reader import Follower
from distlog.transport.sealing import KeyPair
from distlog.transport.shipper import Shipper
from distlog.transport.wire import Contact

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_job_outlives_its_test")]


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
    # Time for two new processes to import torch on a busy host.
    jobs = two_nodes(COUNTING, variables=[{**own, "DISTLOG_EXIT_SECONDS": 120} for own in APART])
    until(lambda: has_arrived("node0", "line 99 of rank 1"))
    killed = [node_process(job) for job in jobs]
    for process in killed:
        process.kill()
    until(lambda: not any(map(is_alive, killed)))
    assert not has_arrived("node0", "line 100 of rank 1")
    Path("go").touch()
    for job in jobs:
        job.wait()
    run = distlog.load("node0")
    assert [messages(run, rank=rank) for rank in (0, 1)] == [lines(0), lines(1)]
    assert not alarms(run)


def test_a_frozen_collector_costs_nothing_that_a_merge_cannot_add():
    jobs = two_nodes(COUNTING, variables=[{**own, "DISTLOG_EXIT_SECONDS": 5} for own in APART])
    until(lambda: has_arrived("node0", "line 99 of rank 1"))
    collector = node_process(jobs[0])
    collector.suspend()
    Path("go").touch()
    for job in jobs:
        job.wait()
    until(lambda: not is_alive(collector))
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


@pytest.mark.every_torch
def test_a_rank_stuck_on_another_node_is_blamed_before_it_has_stalled():
    # Node 0 waits in vain for the other node's end, and has a quarter of this left for its verdict.
    limits = {"TIMEOUT": 8, "DISTLOG_EXIT_SECONDS": 16}
    jobs = two_nodes(DDP, "stuck", variables=[own | limits for own in APART])
    assert "rank 1 stayed outside the collective" in verdict(jobs[0].wait(code=1))
    assert "in wait_for_a_lock" in verdict(jobs[0])


def test_a_clock_that_is_an_hour_ahead_does_not_move_the_blame():
    """Rank 1 fails first. Rank 0 then fails in a way that does not show it to be a victim."""
    skew = """
        import os, sys, time
        if "distlog.store.spool" in sys.modules or "distlog.node.process" in str(sys.orig_argv):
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


@pytest.mark.every_torch
def test_shipping_resumes_over_a_link_that_was_cut_and_past_a_malformed_batch():
    def job():
        from torch.distributed import TCPStore

        run, keys = distlog.load().path, KeyPair.new()
        collector, _ = start_collector(Path("far", run.name), keys)
        address = collector.address
        link = Link(address)
        through_link = Contact(link.listener.getsockname(), collector.key)
        shipper = Shipper(run.name, layout.folders(run)[0], through_link, keys, int)
        shipper.start()
        for number in range(300):
            distlog.event("n", text=f"number {number}")
            if number == 100:
                until(lambda: has_arrived("far", "number 100"))
                link.cut()
            if number == 200:
                until(lambda: link.refused)
                queues_of(TCPStore(*address, wait_for_workers=False)).queue_push(
                    "inbox", b"\xc1garbage"
                )
                link.up = True
        shipper.finish()
        until(lambda: shipper.delivered)
        os._exit(0)  # the collector's thread never returns

    run = distlog.testing.run_ranks(job, 1)
    arrived = Follower(Path("far", run.path.name)).poll()
    texts = [line.data["text"] for _, line in arrived if line.kind == "n"]
    assert texts == [f"number {number}" for number in range(300)]


def test_a_node_of_a_large_job_sends_seldom_unless_it_is_hurried():
    def job():
        run, keys = distlog.load().path, KeyPair.new()
        collector, _ = start_collector(Path("far", run.name), keys)
        distlog.event("n", text="the first")
        shipper = Shipper(run.name, layout.folders(run)[0], collector, keys, int, nodes=500_000)
        shipper.start()
        until(lambda: has_arrived("far", "the first"))
        distlog.event("n", text="the second")
        time.sleep(1)
        assert not has_arrived("far", "the second")
        shipper.hurry()
        until(lambda: has_arrived("far", "the second"))
        os._exit(0)

    assert distlog.testing.run_ranks(job, 1).events("n")


def test_a_node_that_joins_a_running_elastic_job_ships_its_record():
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=test"]

    def start(node):
        options = f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=1"
        # With a shared store, torchrun itself fails when a node joins.
        variables = {**APART[node], "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        variables["DISTLOG_EXIT_SECONDS"] = 120  # for new node processes to import torch
        return Job(BIN / "torchrun", "--nnodes=1:2", *meeting, options, COUNTING, **variables)

    jobs = [start(0)]
    until(Path("halfway-0").exists)
    jobs.append(start(1))
    until(lambda: sum(job.stdout.count("line 99 ") for job in jobs) == 3)
    Path("go").touch()
    for job in jobs:
        job.wait()
    [run] = [r for r in map(distlog.load, ["node0", "node1"]) if r.events("job.end")]
    assert [messages(run, rank=rank, attempt=1) for rank in (0, 1)] == [lines(0), lines(1)]
