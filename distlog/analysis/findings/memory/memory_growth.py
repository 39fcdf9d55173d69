"""memory_growth: memory keeps rising, and would reach its limit within a day."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.timing import memory
from distlog.analysis.timing.memory import Rise
from distlog.analysis.wording import duration, size
from distlog.events.growth import CUDA, DAY_SECONDS, HOST, NAMES, WORKERS
from distlog.events.ranks import name_ranks

_KEPT_TENSORS = "Look for a list or dict that keeps tensors, such as losses with no `.item()`."
_ADVICE = {
    HOST: _KEPT_TENSORS,
    CUDA: _KEPT_TENSORS,
    WORKERS: "Look for a cache in the dataset, or a long Python list in it: each worker comes to"
    " copy such a list as it reads it, which it does not do with an array.",
}


def find(record: Record) -> Iterator[Finding]:
    attempts = [attempt.number for attempt in record.manifest.attempts]
    told: set[str] = set()
    for attempt in reversed(attempts):  # each restart begins to leak anew
        rises = [rise for rise in memory.rises(record, attempt) if rise.seconds_left < DAY_SECONDS]
        for kind in dict.fromkeys(r.growth.kind for r in rises if r.growth.kind not in told):
            told.add(kind)
            alike = [rise for rise in rises if rise.growth.kind == kind]
            yield _finding(alike).of_attempt(attempt, len(attempts))


def _finding(rises: list[Rise]) -> Finding:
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
        f" At that rate it runs out in {duration(seconds_left)}, near step {last_step:,}.",
        evidence=[
            f"Rank {rank} went from {size(growth.first_bytes)} at step {growth.first.step} to"
            f" {size(growth.last_bytes)} at step {growth.last.step}.",
            f"Then {size(growth.left_bytes(peaks.cuda_limit_bytes))} of {limit} were left.",
        ],
        advice=_ADVICE[growth.kind],
    )


CHECK = Check(
    Stage.MEMORY,
    find,
    {"memory_growth": Scope((facts.memory_series,), "no rank's memory kept growing")},
)
