"""no_plan: the planner found no plan."""

from collections.abc import Iterator

from distlog.analysis.failures.endings import Outcome
from distlog.analysis.findings.finding import ERROR, NOTE, WARNING, Finding
from distlog.analysis.plans.shortfall import explain
from distlog.analysis.record import Record
from distlog.events.ranks import name_ranks
from distlog.events.sharding import PlannerCall


def instead_of(record: Record, outcome: Outcome, crash: Finding) -> Finding:
    """Returns the planner's finding where the crash is the planner's error, else the crash."""
    for call in reversed(record.typed(PlannerCall, outcome.attempt.number)):
        failure = outcome.ranks[crash.ranks[0]].failure
        error = call.data.error if set(call.ranks) & set(crash.ranks) else None
        if failure and error and error.message[:100] in failure.data.traceback:
            return _finding(call.data, crash.ranks, ERROR)
    return crash


def survived(record: Record, outcome: Outcome, causes: list[Finding]) -> Iterator[Finding]:
    """Reports a planner's error that the script caught, perhaps to plan again."""
    calls = record.typed(PlannerCall, outcome.attempt.number)
    failed = [call for call in calls if call.data.error]
    if failed and not any(cause.code == "no_plan" for cause in causes):
        severity = WARNING if calls[-1].data.error else NOTE
        yield _finding(failed[-1].data, failed[-1].ranks, severity)


def _finding(call: PlannerCall, ranks: list[int], severity: str) -> Finding:
    shortfall = explain(call)
    return Finding(
        code="no_plan",
        severity=severity,
        ranks=ranks,
        tables=shortfall.tables,
        summary=f"the planner on {name_ranks(ranks)} found no plan: {shortfall.summary}",
        evidence=shortfall.evidence,
        advice=shortfall.advice,
    )
