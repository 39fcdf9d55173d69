"""Speaks on rank 0's node while the job runs: verdicts, memory notices and the merged console.

It diagnoses nothing itself. At a stall or at unequal plans it runs the checks of `doctor` at once,
and leaves the other faults to the rounds of `live_checks.py`. The checks take seconds in a large
job, so they run in a thread while the node goes on watching its ranks.
"""

import collections
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from distlog.analysis.findings.check import Stage
from distlog.analysis.findings.finding import ERROR, WARNING, Finding, verdict, wrap
from distlog.analysis.live_log import LiveLog
from distlog.events.codec import Payload
from distlog.events.job import Resumed, Stall, Start
from distlog.events.sharding import Sharding
from distlog.events.timing import MemoryNotice
from distlog.merge.excerpt import Extent
from distlog.node.live_checks import LiveChecks, findings_so_far
from distlog.recording import notices
from distlog.recording.place import Place
from distlog.store.layout import ESSENTIAL, RunError
from distlog.store.reader import DAMAGE, Follower
from distlog.transport.collector import Collector

_POLL_SECONDS = 0.7
_SETTLE_SECONDS = 1.0  # for the other ranks' side of the story to arrive
_PLAN_MISMATCH = "plan_mismatch"


class _Line(msgspec.Struct, gc=False):
    kind: str
    data: msgspec.Raw


class _Standstill(msgspec.Struct, gc=False):
    """The console reads only this much of a Stall or a Resumed event."""

    rank: int
    after: str = ""


class _Question(NamedTuple):
    findings: Future[list[Finding]]
    tell: Callable[[Future[list[Finding]]], None]


_decode_line = msgspec.json.Decoder(_Line).decode


def _findings(run: Path, attempt: int, last_stage: Stage) -> list[Finding]:
    return [f for f in findings_so_far(run, Extent.ESSENTIAL, last_stage) if f.attempt == attempt]


class LiveConsole:
    def __init__(
        self, place: Place, stdout_fd: int | None, emit: Callable[[Payload], object]
    ) -> None:
        self.checks = LiveChecks(place, emit)
        self._run, self._follower = place.run, Follower(place.run, ESSENTIAL)
        self._stdout_fd = stdout_fd
        # A node process that takes over from a dead one must not print the job's lines again.
        self._bookmark = Path(place.scratch, "shown") if place.scratch else None
        shown = 0.0
        with contextlib.suppress(OSError, ValueError):
            shown = float(self._bookmark.read_text()) if self._bookmark else 0.0
        self._log = LiveLog(place.run, wanted=lambda e: e.time > shown) if stdout_fd else None
        self._poll_at = 0.0
        self._world_size = place.world_size
        self._examiner = ThreadPoolExecutor(1, "distlog-examiner")
        self._start_attempt(place.attempt)

    def _start_attempt(self, attempt: int) -> None:
        self._attempt = attempt
        self._question: _Question | None = None
        self._plans_by_rank = collections.Counter[int | None]()
        # These are the hashes of the ranks' first plans, of their second plans, and so on.
        self._plan_versions = collections.defaultdict[int, set[int]](set)
        self._plans_differ = self._told_plans = False
        self._stalled: set[int] = set()
        self._stalled_at: float | None = None  # of the latest stall that is still to be told
        self._told_blame: list[int] | None = None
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
        has_answer = self._question is not None and self._question.findings.done()
        if now < self._poll_at and not has_answer:
            return
        with collector.paused() if collector else contextlib.nullcontext(set[str]()) as quiet:
            lines = list(self._follower.new_lines(skipping=quiet))
        if lines:
            self.checks.note_news()
        for writer, text in lines:
            if writer.attempt > self._attempt:
                self._start_attempt(writer.attempt)
            if writer.attempt == self._attempt:
                with contextlib.suppress(*DAMAGE):
                    self._see(writer.rank, _decode_line(text))
        if (question := self._question) and question.findings.done():
            self._question = None
            question.tell(question.findings)
        if not self._question:
            self._ask_if_due(now)
        self._poll_at = time.monotonic() + _POLL_SECONDS

    def _ask_if_due(self, now: float) -> None:
        # Ranks stall one after another, and the last one may change the picture.
        everyone = len(self._stalled) == self._world_size
        patience = _SETTLE_SECONDS if everyone else _SETTLE_SECONDS * 3
        if self._plans_differ and not self._told_plans:
            self._plans_differ = False
            self._ask(Stage.SET_UP, self._tell_of_plans)
        elif self._stalled and self._stalled_at and now - self._stalled_at > patience:
            self._stalled_at = None
            if everyone or self._told_blame is None:
                self._ask(Stage.FAILURE, self._tell_of_stall)
        elif not self._stalled:
            self.checks.start_if_due(self._attempt)

    def _ask(self, last_stage: Stage, tell: Callable[[Future[list[Finding]]], None]) -> None:
        findings = self._examiner.submit(_findings, self._run, self._attempt, last_stage)
        self._question = _Question(findings, tell)

    def _see(self, rank: int | None, line: _Line) -> None:
        match line.kind:
            case Start.kind:  # an elastic job may have changed its size
                self._world_size = msgspec.json.decode(line.data, type=Start).world_size
            case Sharding.kind:
                versions = self._plan_versions[self._plans_by_rank[rank]]
                self._plans_by_rank[rank] += 1
                if (version := hash(bytes(line.data))) not in versions:
                    self._plans_differ |= bool(versions)
                    versions.add(version)
            case Stall.kind:
                self._stalled.add(msgspec.json.decode(line.data, type=_Standstill).rank)
                self._stalled_at = time.monotonic()
            case Resumed.kind:
                self._resume(msgspec.json.decode(line.data, type=_Standstill))
            case MemoryNotice.kind:
                self._tell_of_memory(rank, msgspec.json.decode(line.data, type=MemoryNotice))

    def _tell_of_plans(self, findings: Future[list[Finding]]) -> None:
        with contextlib.suppress(OSError, RunError):  # the verdict at the job's end tries again
            if found := [f for f in findings.result() if f.code == _PLAN_MISMATCH]:
                self._told_plans = True
                notices.say(verdict(found))
                self.checks.alert(found)

    def _tell_of_stall(self, findings: Future[list[Finding]]) -> None:
        try:
            found = [f for f in findings.result() if f.code != _PLAN_MISMATCH]
        except (OSError, RunError) as error:
            summary = f"the job makes no progress, and its record cannot be read: {error}"
            found = [Finding(code="hang", severity=WARNING, summary=summary)]
        cause = next((f for f in found if f.severity == ERROR or f.code == "hang"), None)
        if cause and cause.ranks != self._told_blame:
            self._told_blame = cause.ranks
            if cause.code == "hang":
                cause.severity = WARNING  # it may yet turn out to be a pause
            notices.say(verdict([cause]))
            self.checks.alert([cause, *(f for f in found if f is not cause and f.code == "hang")])

    def _tell_of_memory(self, rank: int | None, notice: MemoryNotice) -> None:
        """Tells of the first rank whose memory rises, and of the last whose memory stops rising."""
        was_rising = bool(self._growing)
        self._growing = self._growing | {rank} if notice.is_rising else self._growing - {rank}
        if was_rising != bool(self._growing):
            notices.say(wrap(notice.console_text))

    def _resume(self, resumed: _Standstill) -> None:
        if resumed.after == "stall":
            self._stalled.discard(resumed.rank)
            if not self._stalled and self._question and self._question.tell == self._tell_of_stall:
                self._question = None  # its answer must not pass for that to a later stall
            if not self._stalled and self._told_blame is not None:
                notices.say("the job is moving again.")
                self._told_blame = None
