"""Chooses the findings that go to DISTLOG_ALERT, each once, and words them for a chat."""

import html
import re
import time

import msgspec

from distlog.analysis.findings import all_checks
from distlog.analysis.findings.check import Stage
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.events.alerts import Alerted
from distlog.merge.lines import printable
from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.shutdown.child_process import Request
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.supervisor import Supervisor
from distlog.store import layout
from distlog.store.reader import parse_line, read_lines

# Their warnings mean that the job is slow or its record partial, which can wait until morning.
_CAN_WAIT = (Stage.PLANNER_INPUTS, Stage.SPEED, Stage.SLOWDOWN, Stage.RECORD)
_MAX_TEXT_CHARACTERS = 1200  # with its escapes and the run, it still fits a chat's message
_LONGEST_DELIVERY_SECONDS = 70  # the sender gives up before this


def stage_of(code: str) -> Stage:
    return min(check.stage for check in all_checks() if code in check.codes)


def is_urgent(finding: Finding) -> bool:
    """Says whether the job has failed, its model is wrong or its memory will run out."""
    if finding.severity == WARNING:
        return stage_of(finding.code) not in _CAN_WAIT
    return finding.severity == ERROR


def as_event(finding: Finding) -> Alerted:
    return Alerted(
        code=finding.code, severity=finding.severity, attempt=finding.attempt, step=finding.step
    )


def is_news(finding: Finding, told: list[Alerted]) -> bool:
    alike = [one for one in told if (one.code, one.attempt) == (finding.code, finding.attempt)]
    if finding.code == "hang":  # a job may move on, and hang again
        return all(one.step != finding.step for one in alike)
    if finding.severity == ERROR and stage_of(finding.code) != Stage.FAILURE:
        return all(one.severity != ERROR for one in alike)  # it has got worse
    return not alike


def unsent(place: Place, findings: list[Finding]) -> list[Finding]:
    urgent = list(filter(is_urgent, findings)) if place.settings.alert else []
    sent = _sent(place) if urgent else []
    return [finding for finding in urgent if is_news(finding, sent)]


def _sent(place: Place) -> list[Alerted]:
    """Whoever spoke for the job earlier wrote to this folder, and is no rank."""
    segments = layout.segments(place.spools, layout.ESSENTIAL)
    texts = (text for one in segments if one.writer.rank is None for text in read_lines(one.path))
    lines = (parse_line(text) for text in texts if Alerted.kind.encode() in text)
    return [msgspec.convert(x.data, Alerted) for x in lines if x and x.kind == Alerted.kind]


def text_of(run: str, findings: list[Finding]) -> str:
    first, *others = findings
    told = " ".join(printable(f"{first.severity}: {first.code}: {first.summary}").split())
    words = f"distlog: {told[:_MAX_TEXT_CHARACTERS]}"
    if codes := dict.fromkeys(other.code for other in others):
        words += f" Also: {', '.join(codes)}."
    words += f" Run: {run}"
    # A chat reads <!channel> and <url|label> as markup, and @here as a call to everyone.
    return re.sub(r"@(?=\w)", "@\N{ZERO WIDTH SPACE}", html.escape(words, quote=False))


class Alert:
    """One alert on its way. It has a deadline if the job has ended."""

    def __init__(
        self, place: Place, findings: list[Finding], deadline: Deadline | None = None
    ) -> None:
        run = str(place.home)
        body = {"text": text_of(run, findings), "run": run, "findings": findings}
        self._until = time.monotonic() + (
            deadline.seconds_for_alert if deadline else _LONGEST_DELIVERY_SECONDS
        )
        self._sender = Supervisor("distlog.shutdown.alert_sender", has_console=False)
        subject = msgspec.json.encode(body).decode() + "\n"
        self._sender.send(Request(place=place, subject=subject, deadline=deadline))

    def problems(self) -> list[str]:
        """Waits for the first try, and returns a line for the console unless it succeeded."""
        answer = self._sender.result(self._until, may_go_on=True)
        if answer is None:
            return ["DISTLOG_ALERT has not answered yet, so the alert may not arrive."]
        return [f"an alert did not reach DISTLOG_ALERT: {answer}."] if answer else []


@guarded
def at_the_end(place: Place, findings: list[Finding], deadline: Deadline) -> Alert | None:
    news = unsent(place, findings)
    return Alert(place, news, deadline) if news else None
