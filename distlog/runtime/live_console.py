"""What rank 0's node says while the job runs: mismatched plans, hangs, and the merged console."""

import time

import msgspec

from distlog.analysis.findings import hang, plan_mismatch
from distlog.analysis.findings.finding import verdict
from distlog.events.job import Resumed, Stall
from distlog.events.sharding import Sharding
from distlog.merge.lines import LiveLog
from distlog.recording import notices
from distlog.recording.place import Place
from distlog.store.layout import ESSENTIAL
from distlog.store.reader import Follower, StoredLine

_POLL_SECONDS = 0.7
_SETTLE_SECONDS = 1.0  # for the other ranks' side of the story to arrive


class LiveConsole:
    def __init__(self, place: Place) -> None:
        self._essentials = Follower(place.run, ESSENTIAL)
        merged = place.settings.console == "merged"
        self._log = LiveLog(place.run) if merged else None
        self._polled = 0.0
        self._world_size = place.world_size
        self._attempt = -1
        self._start_attempt(place.attempt)

    def _start_attempt(self, attempt: int) -> None:
        self._attempt = attempt
        self._plans = plan_mismatch.Comparison()
        self._stalls: dict[int, Stall] = {}
        self._stalled_at: float | None = None
        self._told_stall = self._told_plans = False

    def show_lines(self, ending: bool = False) -> None:
        if self._log and (entries := self._log.poll(ending)):
            notices.write("".join(entry.console_text() for entry in entries))

    def update(self) -> None:
        self.show_lines()
        now = time.monotonic()
        if now - self._polled < _POLL_SECONDS:
            return
        self._polled = now
        for writer, line in self._essentials.poll():
            if writer.attempt > self._attempt:
                self._start_attempt(writer.attempt)
            if writer.attempt == self._attempt:
                self._see(writer.rank, line)
        if not self._told_plans and (finding := self._plans.finding()):
            self._told_plans = True
            notices.say(verdict([finding]))
        if self._stalled_at and now - self._stalled_at > _SETTLE_SECONDS and not self._told_stall:
            self._told_stall = True
            notices.say(verdict([hang.while_stalled(self._stalls, self._world_size)]))

    def _see(self, rank: int | None, line: StoredLine) -> None:
        if line.kind == Sharding.kind and rank is not None:
            self._plans.add([rank], msgspec.convert(line.data, Sharding, strict=False))
        elif line.kind == Stall.kind:
            stall = msgspec.convert(line.data, Stall)
            self._stalls[stall.rank], self._stalled_at = stall, time.monotonic()
        elif line.kind == Resumed.kind and line.data["after"] == "stall":
            self._stalls.pop(line.data["rank"], None)
            if not self._stalls:
                if self._told_stall:
                    notices.say("the job is moving again.")
                self._stalled_at, self._told_stall = None, False
