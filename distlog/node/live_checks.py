"""Runs the checks of `doctor` again and again while the job runs, and tells of each fault once."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from distlog.analysis.findings import examine
from distlog.analysis.findings.check import Stage
from distlog.analysis.findings.finding import NOTE, Finding, verdict, wrap
from distlog.analysis.record import Record
from distlog.events.alerts import Alerted
from distlog.events.codec import Payload
from distlog.merge.excerpt import Extent
from distlog.recording import notices
from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.shutdown import alerts
from distlog.shutdown.deadline import seconds_until
from distlog.store.layout import RunError

# The pause before the next round: to confirm a suspicion, after a rare event, and otherwise.
_CONFIRM_SECONDS, _NEWS_SECONDS, _QUIET_SECONDS = 3.0, 15.0, 30.0
_PAUSE_FOR_A_CPU_SECOND = 10  # so that the rounds of a large job take a tenth of a core at most
_HAVE_THEIR_OWN_NOTICE = ("plan_mismatch", "memory_growth")


def findings_so_far(run: Path, extent: Extent, last_stage: Stage) -> list[Finding]:
    record = Record(run, extent)
    record.is_running = True  # even if no rank of this node responds any more
    return [found for found in examine(record, last_stage).findings if found.severity != NOTE]


class LiveChecks:
    """A round has a thread of its own, so that the node goes on watching its ranks."""

    def __init__(self, place: Place, emit: Callable[[Payload], object]) -> None:
        self._place, self._emit = place, emit
        self._round: threading.Thread | None = None
        self._ended_at, self._cpu_seconds = time.monotonic(), 0.0  # of the last round
        self._has_news = self._is_stopped = False
        self._suspected: set[tuple[str, int, str]] = set()
        self._said: list[Alerted] = []
        self._alerting = threading.Lock()

    def note_news(self) -> None:
        self._has_news = True

    def start_if_due(self, attempt: int) -> None:
        if self._round and self._round.is_alive():
            return
        pause = _NEWS_SECONDS if self._has_news else _QUIET_SECONDS
        pause = max(pause, self._cpu_seconds * _PAUSE_FOR_A_CPU_SECOND)
        if time.monotonic() - self._ended_at > (_CONFIRM_SECONDS if self._suspected else pause):
            self._has_news = False
            self._round = threading.Thread(target=self._look, args=[attempt], daemon=True)
            self._round.start()

    def stop(self, until: float) -> None:
        """The verdict at the job's end takes over. A round gets a moment to remove its files."""
        with self._alerting:
            self._is_stopped = True
        if self._round:
            self._round.join(seconds_until(until))

    @guarded
    def alert(self, findings: list[Finding]) -> None:
        with self._alerting:
            if self._is_stopped or not (news := alerts.unsent(self._place, findings)):
                return
            alert = alerts.Alert(self._place, news)
            for finding in news:
                self._emit(alerts.as_event(finding))
        threading.Thread(target=_report_problems, args=[alert], daemon=True).start()

    @guarded
    def _look(self, attempt: int) -> None:
        began, suspected, self._suspected = time.process_time(), self._suspected, set()
        try:
            with contextlib.suppress(OSError, RunError):  # the next round tries again
                found = findings_so_far(self._place.run, Extent.RECENT, Stage.MEMORY)
                self._judge([f for f in found if _is_for_a_round(f, attempt)], suspected)
        finally:
            self._ended_at, self._cpu_seconds = time.monotonic(), time.process_time() - began

    def _judge(self, findings: list[Finding], suspected: set[tuple[str, int, str]]) -> None:
        """A fault counts once two rounds have found it.

        One look may fall between two ranks' events, or between an overflow and the next step.
        """
        news = [finding for finding in findings if alerts.is_news(finding, self._said)]
        confirmed = [finding for finding in news if _key(finding) in suspected]
        self._suspected = {_key(finding) for finding in news} - suspected
        if self._is_stopped:
            return
        for finding in confirmed:
            self._said.append(alerts.as_event(finding))
            if finding.code not in _HAVE_THEIR_OWN_NOTICE:
                notices.say(verdict([finding]))
        self.alert(confirmed)


@guarded
def _report_problems(alert: alerts.Alert) -> None:
    for line in alert.problems():
        notices.say(wrap(line))


def _key(finding: Finding) -> tuple[str, int, str]:
    return finding.code, finding.attempt, finding.severity


def _is_for_a_round(finding: Finding, attempt: int) -> bool:
    """The running attempt's failure is told once it stalls or ends, when all ranks have spoken."""
    is_failing_now = alerts.stage_of(finding.code) == Stage.FAILURE and finding.attempt >= attempt
    return alerts.is_urgent(finding) and not is_failing_now
