"""memory_growth: memory keeps rising, and would reach its limit within a day."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import CannotTell, Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.timing import memory
from distlog.analysis.timing.memory import MemoryRise
from distlog.analysis.wording import duration, size
from distlog.events.growth import (
    CUDA,
    DAY_SECONDS,
    HOST,
    LEAST_POINTS,
    LEAST_SECONDS,
    NAMES,
    WORKERS,
)
from distlog.events.ranks import name_ranks

_KEPT_TENSORS = "Look for a list or dict that keeps tensors, such as losses with no `.item()`."
_ADVICE = {
    HOST: _KEPT_TENSORS,
    CUDA: _KEPT_TENSORS,
    WORKERS: "Look for a cache in the dataset, or a long Python list. Each worker gradually copies"
    " a list as it reads it, so use an array instead.",
}


def find(record: Record) -> Iterator[Finding]:
    attempts = [attempt.number for attempt in record.manifest.attempts]
    told: set[str] = set()
    may_be_filling = False
    for attempt in reversed(attempts):  # each restart begins to leak anew
        rises = [rise for rise in memory.rises(record, attempt) if rise.seconds_left < DAY_SECONDS]
        if rises and record.is_running and attempt == attempts[-1]:
            rises = [rise for rise in rises if rise.growth.is_alarming_live(rise.seconds_left)]
            may_be_filling = not rises
        for kind in dict.fromkeys(r.growth.kind for r in rises if r.growth.kind not in told):
            told.add(kind)
            alike = [rise for rise in rises if rise.growth.kind == kind]
            yield _finding(alike).of_attempt(attempt, len(attempts))
    if may_be_filling:
        raise CannotTell("memory has risen too briefly to tell a leak from a cache that fills")


def _finding(rises: list[MemoryRise]) -> Finding:
    (rank, growth, seconds_left, peaks), ranks = rises[0], sorted(rise.rank for rise in rises)
    steps = max((growth.last.step or 0) - (growth.first.step or 0), 1)
    a_step = growth.bytes_a_second * growth.seconds / steps
    if growth.kind == CUDA:
        limit = f"the GPU's {size(peaks.cuda_limit_bytes)}"
    else:
        limit = f"the {peaks.limited_by}'s {size(peaks.limit_bytes)}"
    last_step = (growth.last.step or 0) + round(seconds_left / growth.seconds * steps)
    return Finding(
        code="memory_growth",
        severity=WARNING,
        ranks=ranks,
        step=growth.first.step,
        summary=f"the {NAMES[growth.kind]} of {name_ranks(ranks)} has risen since step"
        f" {growth.first.step}, by {size(a_step)} a step ({size(growth.bytes_a_second)} a second)."
        f" At that rate, memory runs out in {duration(seconds_left)}, near step {last_step:,}.",
        evidence=[
            f"Rank {rank} went from {size(growth.first_bytes)} at step {growth.first.step} to"
            f" {size(growth.last_bytes)} at step {growth.last.step}.",
            f"At that step, {size(growth.left_bytes(peaks.cuda_limit_bytes))} of {limit} were"
            " left.",
        ],
        advice=_ADVICE[growth.kind],
    )


def _watched_seconds(record: Record) -> float:
    """Returns the longest time in which a rank's memory was sampled often enough for a trend."""
    query = f"""SELECT (max(us) - min(us)) / 1e6 FROM memory WHERE step IS NOT NULL
        GROUP BY attempt, rank HAVING count(DISTINCT step) >= {LEAST_POINTS}
        ORDER BY 1 DESC LIMIT 1"""
    return record.number(memory.MEMORY, query)


def _long_enough(record: Record) -> facts.Lack | None:
    is_long = record.derived(_watched_seconds) >= LEAST_SECONDS
    return facts.require(is_long, "the job trained too briefly to show a trend")


def _compared(record: Record) -> str:
    watched = duration(record.derived(_watched_seconds))
    return f"over {watched}, no rank's memory rose fast enough to run out within a day"


_SCOPE = Scope((facts.memory_series, _long_enough), _compared)
CHECK = Check(Stage.MEMORY, find, {"memory_growth": _SCOPE})
