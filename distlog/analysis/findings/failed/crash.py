"""crash: an exception, or an exit that nothing else explains."""

import collections
import re
from collections.abc import Iterable, Iterator

from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.exceptions import headline, peer_trouble
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.failures.stack_text import stack_text
from distlog.analysis.findings.finding import ERROR, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, listing
from distlog.events.job import Failure
from distlog.events.ranks import name_ranks
from distlog.events.setup import UnusedParameters
from distlog.merge.rows import Typed

Timed = tuple[float, Finding]
_LAST_LINES = 5
_NO_SCRIPT = re.compile(r": (can't open file .*\[Errno \d+\].*)$")


def who(endings: list[Ending]) -> str:
    hosts = listing(dict.fromkeys(ending.host for ending in endings), most=3)
    return f"{name_ranks(ending.rank for ending in endings)} on {hosts}"


def _alike(
    failures: Iterable[tuple[Ending, Typed[Failure]]],
) -> list[tuple[list[Ending], Typed[Failure]]]:
    """Groups ranks that raised the same type at the same place, with the earliest of each."""
    groups = collections.defaultdict(list)
    for ending, event in sorted(failures, key=lambda pair: pair[1].time):
        groups[event.data.type, str(event.data.stack[-1:])].append((ending, event))
    return [
        (list({e.rank: e for e, _ in group}.values()), group[0][1]) for group in groups.values()
    ]


def _finding(endings: list[Ending], failure: Failure, severity: str, where: str = "") -> Finding:
    step, told = failure.state.current_step, headline(failure)
    first_cause = failure.causes[-1].partition("\n")[0][:300] if failure.causes else told
    evidence = [failure.traceback.rstrip()]
    if first_cause != told:
        evidence.append(f"The first exception in the chain was {first_cause}")
    return Finding(
        code="crash",
        severity=severity,
        ranks=sorted(ending.rank for ending in endings),
        step=step,
        summary=f"{who(endings)} raised{where} {at_step(step)}: {told}",
        evidence=evidence,
        advice=f"Fix this error first. `distlog logs --rank {endings[0].rank}` shows what led up"
        " to it.",
    )


def exceptions(record: Record, outcome: Outcome) -> Iterator[Timed]:
    if not outcome.failed:
        return
    raised = [
        (ending, ending.failure)
        for ending in outcome.ranks.values()
        if ending.failure and not ending.trouble and not ending.interrupted
    ]
    for endings, event in _alike(raised):
        if outcome.before_stop(endings[0], event.time):
            finding = _finding(endings, event.data, ERROR)
            if event.data.origin == "handling":
                finding.evidence.append(
                    "The error was still in an `except` or `finally` block when the job ended, so"
                    " Python may never have printed it."
                )
            elif event.data.origin != "uncaught":
                finding.evidence.append("The script caught the error, and then exited.")
            _name_unused_parameters(finding, record, outcome)
            yield event.time, finding


def _name_unused_parameters(finding: Finding, record: Record, outcome: Outcome) -> None:
    events = record.typed(UnusedParameters, outcome.attempt.number)
    unused = [event.data.names for event in events if set(event.ranks) & set(finding.ranks)]
    if unused and unused[-1] and "did not receive grad" in finding.evidence[0]:
        finding.summary = (
            f"{finding.summary.partition(': ')[0]}: DDP got no gradient for {listing(unused[-1])}"
            " in the step before."
        )
        finding.evidence.append(f"Parameters with no gradient: {listing(unused[-1], most=40)}.")
        finding.advice = (
            "Use these parameters in the loss, remove or freeze them, or give DDP"
            " find_unused_parameters=True."
        )


def in_threads(outcome: Outcome) -> Iterator[Finding]:
    raised = [(e, event) for e in outcome.ranks.values() for event in e.thread_failures]
    causes = [
        (ending, event)
        for ending, event in raised
        if not peer_trouble(event.data) and outcome.before_stop(ending, event.time)
    ]
    for endings, event in _alike(causes):
        yield _finding(endings, event.data, WARNING, f" in thread {event.data.thread}")


def exits(record: Record, outcome: Outcome) -> Iterator[Timed]:
    """Reports the ranks that exited by themselves with an error code and no exception."""
    groups = collections.defaultdict(list)
    for ending in outcome.ranks.values():
        by_itself = not (ending.failure or ending.stopped_by_launcher)
        if (ending.code or 0) > 0 and by_itself and outcome.before_stop(ending, ending.exit_time):
            groups[ending.code].append(ending)
    for code, endings in groups.items():
        first = min(endings, key=lambda ending: ending.exit_time or 0)
        finding = Finding(
            code="crash",
            severity=ERROR,
            ranks=[ending.rank for ending in endings],
            step=first.step,
            summary=f"{who(endings)} exited with code {code} {at_step(first.step)}, and the"
            " record holds no exception.",
            evidence=_last_words(record, outcome, first),
            advice=f"`distlog logs --rank {first.rank}` shows what led up to it.",
        )
        unopened = _NO_SCRIPT.search("".join(finding.evidence[-1:]))
        if unopened and code == 2 and first.step is None and not first.exit_call:
            finding.summary = f"{who(endings)} could not start: Python {unopened[1]}."
            finding.evidence = []
            finding.advice = "Check the script's path and the working directory on that host."
        yield first.exit_time or 0, finding


def _last_words(record: Record, outcome: Outcome, ending: Ending) -> list[str]:
    call = ending.exit_call
    called = [stack_text(f"The rank called {call.function} at:", call.stack)] if call else []
    return called + last_lines(record, outcome, ending.rank)


def last_lines(record: Record, outcome: Outcome, rank: int) -> list[str]:
    step = outcome.ranks[rank].step
    recent = f"step >= {step - 2}" if step and step > 2 else "true"  # older ones only distract
    events = record.events(["log"], [rank], attempt=outcome.attempt.number, where=recent)
    texts = [
        f"{event.data.get('message')}\n{event.data.get('traceback', '')}".strip()[-2000:]
        for event in collections.deque(events, _LAST_LINES)
    ]
    return ["\n  ".join([f"The last lines of rank {rank}:", *texts])] if texts else []


def of_lost_peers(record: Record, outcome: Outcome) -> Iterator[Finding]:
    """Explains an attempt in which no rank failed by itself, yet some lost a peer."""
    lost = [ending for ending in outcome.ranks.values() if ending.trouble and ending.failure]
    if not lost or not lost[0].failure:
        return
    others = [e for e in outcome.ranks.values() if not e.trouble and not e.stopped_by_launcher]
    left = [e for e in others if e.code == 0 or (e.finished and not e.exit)]
    # A rank that was already on its way out may get the launcher's signal all the same.
    left = left or [e for e in outcome.ranks.values() if e.finished and not e.failure]
    vanished = [e for e in others if e.rank in outcome.attempt.partial_ranks and not e.exit]
    finding = Finding(
        code="crash",
        severity=ERROR,
        step=lost[0].step,
        summary=f"{name_ranks(e.rank for e in lost)} lost the connection to a peer"
        f" {at_step(lost[0].step)}, and the record does not show why.",
        evidence=[lost[0].failure.data.traceback.rstrip()],
        advice="Check the network and the hosts. If other nodes kept records of their own,"
        " `distlog merge DIR...` adds them.",
    )
    if culprits := left or vanished:
        finding.ranks = [ending.rank for ending in culprits]
        finding.step = culprits[0].step if culprits[0].state else finding.step
        finding.evidence = _last_words(record, outcome, culprits[0])
    if left:
        finding.summary = (
            f"{who(left)} exited {at_step(finding.step)}, while the others trained on."
        )
        finding.advice = (
            "Give every rank the same number of batches, and let all ranks stop on the same"
            " condition."
        )
    elif vanished:
        finding.code = "killed"
        what = "vanished"
        if not outcome.attempt.launcher_abilities.runs_node_process and culprits[0].state:
            what = "was killed, or lost its host,"  # it wrote here, so nothing is on its way
        finding.summary = (
            f"{who(vanished)} {what} {at_step(finding.step)}. No launcher recorded the signal."
        )
        finding.advice = (
            "Check that host, its network and the scheduler's log. If the host kept a record of its"
            " own, `distlog merge DIR...` adds it."
        )
    yield finding
