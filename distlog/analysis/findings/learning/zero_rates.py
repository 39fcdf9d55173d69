"""The part of not_learning that reads the learning rates."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.layers import last_layers, together
from distlog.analysis.training.metrics import METRICS, losses
from distlog.analysis.wording import listing
from distlog.events.learning import FusedRate
from distlog.events.metrics import FUSED_RATE, RATE
from distlog.events.ranks import name_ranks

# A cool-down ends at 0, and a few steps may follow it. More than both of these is a mistake.
_IDLE_SHARE, _IDLE_STEPS = 0.2, 20
# A rate is as good as 0 below both of these. ReduceLROnPlateau stops at 1e-8.
_LEAST_RATE, _LEAST_SHARE_OF_PEAK = 5e-9, 1e-6


class Rate(NamedTuple):
    """The course of one learning rate on one rank."""

    name: str
    source: str
    rank: int
    last_step: int
    peak: float
    is_stuck_at_zero: bool
    is_rising: bool


def rates(record: Record, attempt: int) -> list[Rate]:
    # A kernel has its default rate until the optimizer's first step gives it the script's.
    query = f"""
        SELECT name, source, rank, arg_max(step, place), max(max),
            arg_max(max, place) = 0 AND bool_and(max = 0 OR (source = '{FUSED_RATE}' AND step = 0)),
            arg_max(value, place) > arg_max(value, place, 2)[2]
        FROM metrics WHERE attempt = {attempt} AND source IN {FUSED_RATE, RATE}
        GROUP BY name, source, rank"""
    return [Rate(*row) for row in record.select(METRICS, query)]


def stuck_at_zero(record: Record, attempt: int, all_rates: list[Rate]) -> Iterator[Finding]:
    tables = {
        (rank, event.data.series): event.data.tables
        for event in record.typed(FusedRate, attempt)
        for rank in event.ranks
    }
    for source in (FUSED_RATE, RATE):
        stuck = [one for one in all_rates if one.source == source and one.is_stuck_at_zero]
        if not stuck:
            continue
        ranks = sorted({one.rank for one in stuck})
        names = sorted({table for one in stuck for table in tables.get((one.rank, one.name), ())})
        severity, what = WARNING, f"the fused learning rate of {listing(names)}"
        advice = 'Set "learning_rate" in fused_params, or lr in apply_optimizer_in_backward.'
        if source == RATE:
            what = f"the learning rate {listing(sorted({repr(one.name) for one in stuck}))}"
            advice = "Check the rate, and that a warm-up's scheduler is stepped."
            learning = {_optimizer_of(one) for one in all_rates if one.peak > 0}
            if learning.issuperset(map(_optimizer_of, stuck)):  # a usual way to freeze a group
                severity = NOTE
                advice = (
                    "If the weights are meant to be frozen, call `requires_grad_(False)`, which"
                    " also saves time."
                )
        yield Finding(
            code="not_learning",
            severity=severity,
            ranks=ranks,
            tables=names,
            summary=f"{what} stays 0 on {name_ranks(ranks)}, so the weights that use it never"
            " change.",
            advice=advice,
        )


def _optimizer_of(rate: Rate) -> tuple[int, str]:
    return rate.rank, rate.name.partition("/group_")[0]


def often_zero(record: Record, attempt: int, all_rates: list[Rate]) -> Iterator[Finding]:
    """Finds a run that trained for a large part of its steps with every rate at 0."""
    dense, of_loss = [one for one in all_rates if one.source == RATE], losses(record, attempt)
    peak = max((one.peak for one in dense), default=0)
    if not (peak > 0 and of_loss):
        return
    first, end = min(m.first_step for m in of_loss), max(m.last_step for m in of_loss) + 1
    least = min(_LEAST_RATE, peak * _LEAST_SHARE_OF_PEAK)
    spans = _zero_spans(record, attempt, min(one.rank for one in dense), least, end)
    # A series that was made coarser hides where in a window it was 0, and other ranks may differ.
    moving = [u.step for u in together(record.derived(last_layers)) if (u.rate or 0) > least]
    spans = [span for span in spans if not any(step in span for step in moving)]
    idle = sum(map(len, spans))
    if idle <= max(_IDLE_SHARE * (end - first), _IDLE_STEPS):
        return
    longest, evidence = max(spans, key=len), []
    ranks = record.manifest.most_ranks
    if longest.stop == end and ranks > 1 and round(end / max(longest.start, 1), 1) == ranks:
        evidence.append(
            f"The schedule ran {ranks} times too fast, and the job has {ranks} ranks. This happens"
            " when a scheduler is stepped once for each process."
        )
    advice = "Give the scheduler the run's real number of steps, and step it once for each update."
    if longest.start <= first:
        advice = "A warm-up stayed at 0. Step its scheduler after each update, not each epoch."
    yield Finding(
        code="not_learning",
        severity=WARNING,
        step=longest.start,
        summary=f"every learning rate was 0, or nearly 0, from step {longest.start:,} to step"
        f" {longest.stop - 1:,}. In all, {idle:,} of the run's {end - first:,} steps were wasted.",
        evidence=evidence,
        advice=advice,
    )


def _zero_spans(record: Record, attempt: int, rank: int, least: float, end: int) -> list[range]:
    """Returns the steps in which none of one rank's rates was above `least`."""
    # A rate holds until its next value. A window that reaches 0 is taken to end there.
    query = f"""
        SELECT name, if(is_zero AND max > {least}, step, first_step) AS start, is_zero FROM (
            SELECT *, min <= {least} AS is_zero FROM metrics
            WHERE attempt = {attempt} AND rank = {rank} AND source = '{RATE}'
        ) QUALIFY is_zero IS DISTINCT FROM lag(is_zero) OVER (PARTITION BY name ORDER BY place)
        ORDER BY start, place"""
    are_zero: dict[str, bool] = {}
    changes: dict[int, bool] = {}
    for name, step, is_zero in record.select(METRICS, query):
        are_zero[name] = is_zero
        changes[min(step, end)] = all(are_zero.values())
    turns = [next(same) for _, same in itertools.groupby(changes.items(), lambda pair: pair[1])]
    pairs = itertools.pairwise([*turns, (end, False)])
    return [range(start, stop) for (start, is_zero), (stop, _) in pairs if is_zero]
