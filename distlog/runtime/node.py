"""The node process: watches the workers from outside, ships or collects, and merges at the end.

It is a process of its own because a thread inside a TCPStore call aborts its process at exit, and
can block while it holds the GIL.
"""

import contextlib
import os
import resource
import select
import socket
import threading
import time

import msgspec

from distlog.events.job import Clock, End
from distlog.recording import guard, notices
from distlog.recording.guard import guarded
from distlog.recording.recorder import open_spool, warn_unwritable
from distlog.recording.stalls import StallWatch
from distlog.runtime import wrap_up
from distlog.runtime.delivery import deliver
from distlog.runtime.live_console import LiveConsole
from distlog.runtime.memory import MemoryWatch
from distlog.runtime.native_output import NativeOutput
from distlog.runtime.node_handle import Orders
from distlog.runtime.processes import leave_signals_to_parent
from distlog.runtime.uploading import Uploading
from distlog.store import progress
from distlog.transport.collector import Collector
from distlog.transport.shipper import Shipper

_TICK_SECONDS = 0.25
_SHARE_FOR_PEERS = 0.7  # of the time until the deadline; the merge gets the rest
_MAX_SHIPPERS = 200


class _Attempt:
    """Watches one attempt's workers."""

    def __init__(self, orders: Orders) -> None:
        self.place, self.ranks = orders.place, list(orders.pids)
        self.spool = open_spool(orders.place)
        self._memory = MemoryWatch(orders.pids)
        self._stalls = StallWatch(self.place.settings.stall_seconds, report_pauses=orders.node > 0)
        self._outputs = [NativeOutput(self.place, *item) for item in orders.outputs.items()]
        self._sampled = 0.0

    @guarded
    def watch(self, ending: bool = False) -> None:
        for output in self._outputs:
            output.read(ending)
        if not ending and time.monotonic() - self._sampled < 0.45:
            return
        self._sampled = time.monotonic()
        with contextlib.suppress(OSError):
            self.spool.reopen_if_deleted()
        for last_samples in self._memory.sample(ending):
            self.spool.emit(last_samples)
        states = progress.read_states(self.place.spools, f"a{self.place.attempt}-*")
        writers = progress.latest_by_rank(states, self.place.attempt)
        alive = {rank: states[writer] for rank, writer in writers.items() if rank in self._memory}
        for event in self._stalls.check(alive):
            self.spool.emit(event)


class _Node:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._attempt = _Attempt(orders)
        self._console = LiveConsole(orders.place, orders.stdout_fd)
        self._collector: Collector | None = None
        self._shipper: Shipper | None = None
        self._shippers = 0
        guard.sink = lambda error: self._attempt.spool.emit(error)
        self._uploading = Uploading()
        guarded(self._uploading.start)(orders.place, lead=orders.node == 0)

    def obey(self, orders: Orders) -> None:
        if orders.place.attempt != self._attempt.place.attempt:
            self._attempt.watch(ending=True)
            self._attempt = _Attempt(orders)
        self._orders = orders

    @guarded
    def tick(self) -> None:
        self._attempt.watch()
        self._connect()
        if self._orders.node == 0:
            self._console.update()
        elif not self._orders.collector:
            self._console.show_lines()

    def _connect(self) -> None:
        orders, place = self._orders, self._orders.place
        if orders.listen_fd is not None and not self._collector:
            self._collector = Collector(place.run, place.settings.max_bytes, place.world_size)
            self._collector.on_error = lambda error: warn_unwritable(place, error)
            with socket.socket(fileno=os.dup(orders.listen_fd)) as listener:
                host, port = listener.getsockname()[:2]
            arguments = (orders.listen_fd, host.replace("0.0.0.0", "127.0.0.1"), port)
            threading.Thread(target=guarded(self._collector.serve), args=arguments).start()
        if self._shipper and (self._shipper.stuck or self._shipper.address != orders.collector):
            self._shipper.abandoned, self._shipper = True, None
        if orders.collector and not self._shipper and self._shippers < _MAX_SHIPPERS:
            self._shippers += 1
            self._shipper = Shipper(place.run.name, place.spools, orders.collector, self._on_clock)
            self._shipper.start()

    def _on_clock(self, offset_us: int) -> None:
        self._attempt.spool.emit(Clock(ranks=self._attempt.ranks, offset_us=offset_us))

    def finish(self) -> str:
        orders = self._orders
        deadline = orders.finish_by or time.monotonic() + orders.place.settings.exit_seconds
        self._uploading.hurry()
        last_words = self._collect(deadline)
        return deliver(last_words, orders.place, orders.node == 0, deadline, self._uploading)

    def _collect(self, deadline: float) -> str:
        orders, now = self._orders, time.monotonic()
        patience = now + (deadline - now) * _SHARE_FOR_PEERS
        self._attempt.watch(ending=True)
        self._connect()
        if shipper := self._shipper:
            shipper.finishing.set()
            while time.monotonic() < patience and not (shipper.delivered or shipper.refused):
                time.sleep(0.01)
            if shipper.delivered:
                return self._own_verdict()
        collector = self._collector
        while collector and len(collector.finished) < orders.peers and time.monotonic() < patience:
            time.sleep(0.01)
        if orders.node == 0 or not orders.collector:
            self._console.show_lines(ending=True)
        if orders.node != 0:
            return self._own_verdict() + (
                f"node {orders.node} could not send all of its record to rank 0's node. It is in"
                f" {orders.place.run}.\nnext: distlog merge RANK_0_DIR {orders.place.run}"
            )
        self._attempt.spool.emit(End())
        return wrap_up.last_words(orders.place)

    def _own_verdict(self) -> str:
        """Rank 0's node may wait in a collective for a long time yet."""
        if not self._orders.failed:
            return ""
        return wrap_up.own_verdict(self._orders.place, self._attempt.ranks)


def main() -> None:
    leave_signals_to_parent()
    with contextlib.suppress(ValueError, OSError):  # the collector has a socket for each node
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # TCPStore prints C++ stacks on every hiccup, so only our own lines keep the real stderr.
    notices.console_fd = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    node, orders, unread, agent_alive = None, None, b"", True
    while agent_alive and not (orders and orders.finish_by):
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            received = os.read(0, 1 << 20)
            agent_alive = bool(received)
            *lines, unread = (unread + received).split(b"\n")
            for line in lines:
                orders = msgspec.json.decode(line, type=Orders)
                node = node or _Node(orders)
                node.obey(orders)
        if node:
            node.tick()
    last_words = guarded(node.finish)() if node else ""
    if agent_alive:
        with contextlib.suppress(OSError):
            os.write(1, (last_words or "").encode(errors="replace"))
    else:
        notices.say(last_words or "")
    os._exit(last_words is None)  # the transport's threads never return
