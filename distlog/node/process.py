"""The node process watches the workers from outside, ships or collects, and merges at the end.

It is a process of its own because a thread inside a TCPStore call aborts its process at exit, and
can block while it holds the GIL.
"""

import contextlib
import gc
import os
import resource
import socket
import threading
import time
from collections.abc import Callable

from distlog.events.codec import Payload
from distlog.events.job import Clock, End
from distlog.node.handle import Assignment
from distlog.node.live_console import LiveConsole
from distlog.node.watching import AttemptWatch
from distlog.recording import guard, notices
from distlog.recording.guard import guarded
from distlog.recording.recorder import warn_unwritable
from distlog.shutdown import wrap_up
from distlog.shutdown.child_process import Parent, serve_until_end
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.delivery import deliver
from distlog.shutdown.ending import JobEnd
from distlog.transport import inbox
from distlog.transport.collector import Collector
from distlog.transport.sealing import CollectorSeal, KeyPair
from distlog.transport.shipper import Shipper

_TICK_SECONDS = 0.25
_MAX_SHIPPER_STARTS = 200


class _Node:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._attempt = AttemptWatch(assignment)
        self._console = LiveConsole(assignment.place, assignment.stdout_fd, self._emit)
        self._collector: Collector | None = None
        self._seal: CollectorSeal | None = None
        self._shipper: Shipper | None = None
        self._shipper_starts = 0
        guard.sink = self._emit
        self._ending = JobEnd()
        self._ending.start_uploader(assignment.place, lead=assignment.node == 0)

    def _emit(self, event: Payload) -> None:
        self._attempt.spool.emit(event)

    def take_on(self, assignment: Assignment) -> None:
        if assignment.place.attempt != self._attempt.place.attempt:
            self._attempt.watch(ending=True)
            self._attempt = AttemptWatch(assignment)
            # An elastic job may have changed its size, and the ranks of this node.
            if self._collector:
                self._collector.world_size = assignment.place.world_size
            if self._shipper:
                self._shipper.measure_clock_again()
        if self._seal:
            self._seal.members = assignment.members
        self._assignment = assignment

    @guarded
    def tick(self) -> None:
        has_stalled = self._attempt.watch()
        self._connect()
        if has_stalled and self._shipper:
            self._shipper.hurry()
        if self._assignment.node == 0:
            self._console.update(self._collector)
        elif not self._assignment.collector:
            self._console.show_lines()
        self._ending.keep_alive()

    def _connect(self) -> None:
        assignment, place = self._assignment, self._assignment.place
        collector, keys = assignment.collector, assignment.keys
        if keys and assignment.listen_fd is not None and not self._collector:
            self._start_collector(assignment.listen_fd, keys)
        if self._shipper and (self._shipper.stuck or self._shipper.collector != collector):
            self._shipper.abandoned, self._shipper = True, None
        if keys and collector and not self._shipper and self._shipper_starts < _MAX_SHIPPER_STARTS:
            self._shipper_starts += 1
            self._shipper = Shipper(
                place.run.name, place.spools, collector, keys, self._on_clock, assignment.nodes
            )
            self._shipper.start()

    def _start_collector(self, listen_fd: int, keys: KeyPair) -> None:
        place = self._assignment.place
        self._collector = Collector(place.run, place.settings.max_bytes, place.world_size)
        self._collector.on_error = lambda error: warn_unwritable(place, error)
        self._seal = CollectorSeal(keys, self._assignment.members)
        with socket.socket(fileno=os.dup(listen_fd)) as listener:
            host, port = listener.getsockname()[:2]
        host = host.replace("0.0.0.0", "127.0.0.1")
        arguments = (self._collector, self._seal, listen_fd, host, port)
        threading.Thread(target=guarded(inbox.serve), args=arguments).start()

    def _on_clock(self, offset_us: int) -> None:
        self._attempt.spool.emit(Clock(ranks=self._attempt.ranks, offset_us=offset_us))

    def finish(self, tell_early: Callable[[str], object]) -> str:
        place, lead = self._assignment.place, self._assignment.node == 0
        deadline = self._assignment.deadline or Deadline.from_now(place.settings.exit_seconds)

        def conclude() -> str:
            self._console.checks.stop(deadline.for_other_ranks)
            if lead and self._assignment.failed:
                wrap_up.note_slurm_stop(place, deadline)
            last_words = self._collect(deadline, tell_early)
            return deliver(last_words, place, lead, deadline)

        return self._ending.finish(place, lead, deadline, conclude)

    def _collect(self, deadline: Deadline, tell_early: Callable[[str], object]) -> str:
        assignment, until = self._assignment, deadline.for_other_nodes
        self._attempt.watch(ending=True)
        self._connect()
        if shipper := self._shipper:
            shipper.finish()
            while time.monotonic() < until and not (shipper.delivered or shipper.refused):
                time.sleep(0.01)
            if shipper.delivered:
                return self._own_verdict()
        finished = self._collector.finished if self._collector else set()
        while self._collector and len(finished) < assignment.peers and time.monotonic() < until:
            time.sleep(0.01)
        if assignment.node == 0 or not assignment.collector:
            self._console.show_lines(ending=True)
        if assignment.node != 0:
            return self._own_verdict() + (
                f"node {assignment.node} could not send all of its record to rank 0's node. It is"
                f" in {assignment.place.home}.\n"
                f"next: distlog merge RANK_0_DIR {assignment.place.home}"
            )
        self._attempt.spool.emit(End())
        return wrap_up.last_words(assignment.place, deadline, tell_early)

    def _own_verdict(self) -> str:
        """Gives this node's verdict, since rank 0's node may wait in a collective for long yet."""
        if not self._assignment.failed:
            return ""
        return wrap_up.own_verdict(self._assignment.place, self._attempt.ranks)


def prepare_for_many_nodes() -> None:
    gc.set_threshold(100_000)  # their ledgers are millions of objects
    with contextlib.suppress(ValueError, OSError):  # the collector has a socket for each node
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _run(agent: Parent[Assignment]) -> str | None:
    prepare_for_many_nodes()
    node = _Node(agent.request)
    node.tick()
    while agent.is_connected and not agent.request.deadline:
        for assignment in agent.receive(_TICK_SECONDS):
            node.take_on(assignment)
        node.tick()
    last_words = guarded(node.finish)(agent.answer if agent.is_connected else notices.say)
    if last_words and not agent.is_connected:
        notices.say(last_words)
    return last_words


def main() -> None:
    serve_until_end(_run, Assignment)
