"""The watcher process does for one rank that has no agent what the node process does for a node.

It samples the rank's memory, notices its stalls and records its death. Rank 0's also speaks of
hangs and other faults, and gives the verdict if rank 0 does not live to do so.
"""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from distlog.events.job import End, Stopped
from distlog.node import remains
from distlog.node.handle import AWAIT_CODE, STOP, Assignment
from distlog.node.process_end import ProcessEnd
from distlog.node.watching import AttemptWatch
from distlog.recording import guard
from distlog.recording.guard import guarded
from distlog.recording.place import LAUNCHER
from distlog.recording.recorder import open_spool
from distlog.shutdown import child_process, wrap_up
from distlog.shutdown.child_process import Parent, Request
from distlog.shutdown.deadline import Deadline

_TICK_SECONDS = 0.25
_CONSOLE_AFTER_SECONDS = 2  # its imports take a second, which a short job need not pay


class _Watcher:
    def __init__(self, parent: Parent[Request]) -> None:
        self._parent, request = parent, parent.request
        self._place, self._rank = request.place, request.place.rank or 0
        self._end = ProcessEnd(request.parent)
        self._as_launcher = replace(request.place, role=LAUNCHER, rank=None)
        pids = {self._rank: request.parent}
        assignment = Assignment(place=self._as_launcher, node=0, pids=pids, outputs={})
        self._attempt = AttemptWatch(assignment)
        self._stop_checks: Callable[[float], None] = lambda until: None
        guard.sink = self._attempt.spool.emit
        signal.signal(signal.SIGTERM, self._note_signal)

    def _note_signal(self, *arguments: Any) -> None:
        """Only what signals every process of a job reaches this one, and SIGKILL may follow."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not self._place.abilities.sees_exit_codes:
            self._attempt.spool.emit(Stopped(signal="SIGTERM", first_rank=self._rank))

    def run(self) -> None:
        if self._rank == 0:
            threading.Thread(target=guarded(self._speak), daemon=True).start()
        command = self._watch()
        self._stop_checks(time.monotonic() + _TICK_SECONDS)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self._place.spools.is_dir():
            self._attempt.watch(ending=True)
        if command == AWAIT_CODE:
            self._record_exit_code()
        elif not command and not self._place.abilities.sees_exit_codes:
            self._record_death()

    def _watch(self) -> str:
        """Returns the rank's last command, or nothing if it died without one."""
        rank = self._parent
        while True:
            has_ended = self._end.has_come.wait(_TICK_SECONDS / 5)
            if not (rank.is_connected or has_ended or self._end.is_near()):
                return STOP  # the rank has become another program, or has closed its descriptors
            rank.receive(_TICK_SECONDS / 5 if has_ended else _TICK_SECONDS)
            if rank.request.subject or has_ended:
                return rank.request.subject
            if rank.is_connected:
                self._attempt.watch()

    def _speak(self) -> None:
        """This has a thread, since the other ranks' records may be on a network disk."""
        time.sleep(_CONSOLE_AFTER_SECONDS)
        from distlog.node.live_console import LiveConsole

        console = LiveConsole(replace(self._place, staging=None), None, self._attempt.spool.emit)
        self._stop_checks = console.checks.stop
        while not self._end.has_come.wait(_TICK_SECONDS):
            guarded(console.update)()

    def _record_exit_code(self) -> None:
        """The rank has ended its record, and its staging directory is gone."""
        has_ended = self._end.has_come.wait(self._place.settings.exit_seconds * 2)
        home = replace(self._as_launcher, staging=None)
        child_process.die_at(Deadline.from_now(home.settings.exit_seconds).end)
        if has_ended and (self._end.code or 0) > 0 and home.spools.is_dir():
            event = remains.exit_event(home, self._rank, self._end.code)
            open_spool(home).emit(event, us=self._end.us)

    def _record_death(self) -> None:
        deadline = Deadline.from_now(self._place.settings.exit_seconds)
        child_process.die_at(deadline.end)
        if not self._place.spools.is_dir():
            return
        event = remains.exit_event(self._place, self._rank, self._end.code)
        self._attempt.spool.emit(event, us=self._end.us)
        if self._place.speaks_for_job:
            self._attempt.spool.emit(End())
            wrap_up.conclude(self._place, deadline, is_job_alive=False)


def main() -> None:
    child_process.serve_until_end(lambda rank: guarded(_Watcher(rank).run)(), Request)
