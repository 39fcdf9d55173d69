"""What rank 0's node says while the job runs: mismatched plans, hangs, and the merged console."""

import contextlib
import time
from pathlib import Path

from distlog.analysis.collectives import ledgers, reading
from distlog.analysis.findings.failed import collective_mismatch, hang
from distlog.analysis.findings.finding import Finding, verdict, wrap
from distlog.analysis.findings.setup import plan_mismatch
from distlog.analysis.live_events import LiveEvents
from distlog.analysis.live_log import LiveLog
from distlog.events.codec import Payload
from distlog.events.job import DEAD_THREAD_STEPS, Failure, Resumed, Stall, Start
from distlog.events.sharding import Sharding
from distlog.events.timing import MemoryNotice
from distlog.recording import notices
from distlog.recording.place import Place
from distlog.transport.collector import Collector

_POLL_SECONDS = 0.7
_SETTLE_SECONDS = 1.0  # for the other ranks' side of the story to arrive
_KINDS = (Start, Stall, MemoryNotice, Resumed, Sharding, Failure, *ledgers.KINDS)


class LiveConsole:
    def __init__(self, place: Place, stdout_fd: int | None) -> None:
        self._events = LiveEvents(place.run, _KINDS)
        self._stdout_fd = stdout_fd
        # A node process that takes over from a dead one must not print the job's lines again.
        self._bookmark = Path(place.scratch, "shown") if place.scratch else None
        shown = 0.0
        with contextlib.suppress(OSError, ValueError):
            shown = float(self._bookmark.read_text()) if self._bookmark else 0.0
        self._log = LiveLog(place.run, wanted=lambda e: e.time > shown) if stdout_fd else None
        self._poll_at = 0.0
        self._world_size = place.world_size
        self._start_attempt(place.attempt)

    def _start_attempt(self, attempt: int) -> None:
        self._attempt = attempt
        self._plans = plan_mismatch.Comparison()
        self._stalls: dict[int, Stall] = {}
        self._facts = ledgers.new_facts()
        self._raised: dict[int, Failure] = {}
        self._stalled_at: float | None = None  # of the latest stall that is still to be told
        self._told_blame: list[int] | None = None
        self._told_plans = self._new_plans = False
        self._growing: set[int | None] = set()

    def show_lines(self, ending: bool = False) -> None:
        while self._log and (entries := self._log.poll(ending)):
            notices.write("".join(entry.console_text() for entry in entries), self._stdout_fd)
            with contextlib.suppress(OSError):
                if self._bookmark:
                    self._bookmark.write_text(str(self._log.shown_until))
            if not ending:
                return

    def update(self, collector: Collector | None = None) -> None:
        self.show_lines()
        now = time.monotonic()
        if now < self._poll_at:
            return
        with collector.paused() if collector else contextlib.nullcontext(set[str]()) as quiet:
            events = list(self._events.poll(skipping=quiet))
        for writer, step, event in events:
            if writer.attempt > self._attempt:
                self._start_attempt(writer.attempt)
            if writer.attempt == self._attempt:
                self._see(writer.rank, step, event)
        self._poll_at = time.monotonic() + _POLL_SECONDS
        if self._new_plans and not self._told_plans and (finding := self._plans.finding()):
            self._told_plans = True
            notices.say(verdict([finding]))
        self._new_plans = False
        # Ranks stall one after another, and the last one may change the picture.
        everyone = len(self._stalls) == self._world_size
        patience = _SETTLE_SECONDS if everyone else _SETTLE_SECONDS * 3
        if self._stalls and self._stalled_at and now - self._stalled_at > patience:
            self._stalled_at = None
            finding = self._why_stalled()
            if self._told_blame is None or (everyone and finding.ranks != self._told_blame):
                self._told_blame = finding.ranks
                notices.say(verdict([finding]))

    def _why_stalled(self) -> Finding:
        states = {rank: stall.state for rank, stall in self._stalls.items()}
        known = ledgers.Ledgers(self._facts, states)
        difference = None if self._raised else reading.first_difference(known, True, set())
        if difference and not difference.ran_out:
            return collective_mismatch.finding_of(difference)
        return hang.while_stalled(self._stalls, self._world_size, self._raised, known, difference)

    def _see(self, rank: int | None, step: int | None, event: Payload) -> None:
        match event:
            case Start():  # an elastic job may have changed its size
                self._world_size = event.world_size
            case Stall():
                self._stalls[event.rank], self._stalled_at = event, time.monotonic()
                raised = self._raised.get(event.rank)
                if raised and raised.state.beats + DEAD_THREAD_STEPS < event.state.beats:
                    del self._raised[event.rank]
            case MemoryNotice():
                self._tell_of_memory(rank, event)
            case Resumed():
                self._resume(event)
            case Sharding() if rank is not None:
                self._plans.add([rank], event)
                self._new_plans = True
            case Failure() if rank is not None:
                self._raised[rank] = event
            case _ if rank is not None:
                self._facts[rank].add(event, step)

    def _tell_of_memory(self, rank: int | None, notice: MemoryNotice) -> None:
        """Of the first rank whose memory rises, and of the last one whose memory no longer does."""
        was_rising = bool(self._growing)
        self._growing = self._growing | {rank} if notice.is_rising else self._growing - {rank}
        if was_rising != bool(self._growing):
            notices.say(wrap(notice.console_text))

    def _resume(self, resumed: Resumed) -> None:
        if resumed.after == "exception":
            self._raised.pop(resumed.rank, None)
        elif resumed.after == "stall":
            self._stalls.pop(resumed.rank, None)
            if not self._stalls and self._told_blame is not None:
                notices.say("the job is moving again.")
                self._told_blame = None
