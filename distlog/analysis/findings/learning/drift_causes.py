"""Finds what changed in the steps in which equal replicas diverged."""

from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.analysis.training.metrics import METRICS
from distlog.events.collectives import DDP_REDUCTION, CallSite, Patterns
from distlog.events.metrics import RATE


class DriftCause(NamedTuple):
    evidence: str
    advice: str


def drift_cause(record: Record, attempt: int, ranks: list[int], steps: range) -> DriftCause | None:
    """`ranks` are two that no longer agree, and `steps` those whose updates made them differ."""
    return _stopped_reducing(record, attempt, ranks[0], steps) or _unequal_rates(
        record, attempt, ranks, steps
    )


def _stopped_reducing(record: Record, attempt: int, rank: int, steps: range) -> DriftCause | None:
    sites = (event for event in record.typed(CallSite, attempt) if rank in event.ranks)
    reducing = {event.data.number for event in sites if event.data.issuer == DDP_REDUCTION}
    events = [event.data for event in record.typed(Patterns, attempt) if rank in event.ranks]
    without = {
        int(number)
        for event in events
        for number, calls in event.new.items()
        if reducing.isdisjoint(site for site, _ in calls)
    }
    changes = sorted(change for event in events for change in event.changes)
    stops = (step for step, pattern in changes if step in steps and pattern in without)
    if not reducing or (step := next(stops, None)) is None:
        return None
    return DriftCause(
        f"DDP reduced no gradient in step {step:,}, though it does in other steps.",
        "Look at what the script did just before that step. DDP stops reducing once its model is"
        " moved or cast, is called as `.module`, or is updated inside `no_sync()`. After a move,"
        " wrap the model in DDP again.",
    )


def _unequal_rates(
    record: Record, attempt: int, ranks: list[int], steps: range
) -> DriftCause | None:
    """A rate holds until its next value. Values that were joined into a window say nothing."""
    query = f"""WITH rates AS (
            SELECT rank, name, first_step, value, count FROM metrics WHERE attempt = {attempt}
                AND source = '{RATE}' AND rank IN {ranks} AND first_step < {steps.stop}
        ), moments AS (
            SELECT DISTINCT name, greatest(first_step, {steps.start}) AS moment FROM rates
        ) SELECT moment, one.value, other.value FROM moments
        ASOF JOIN (FROM rates WHERE rank = {ranks[0]}) AS one
            ON one.name = moments.name AND one.first_step <= moment
        ASOF JOIN (FROM rates WHERE rank = {ranks[1]}) AS other
            ON other.name = moments.name AND other.first_step <= moment
        WHERE one.count = 1 AND other.count = 1 AND one.value != other.value
        ORDER BY moment LIMIT 1"""
    for step, one, other in record.select(METRICS, query):
        return DriftCause(
            f"In step {step:,} the learning rate was {one:.4g} on rank {ranks[0]} and {other:.4g}"
            f" on rank {ranks[1]}.",
            "Step the scheduler in the same way on every rank. If it follows a metric, as"
            " ReduceLROnPlateau does, average that metric over the ranks first.",
        )
    return None
