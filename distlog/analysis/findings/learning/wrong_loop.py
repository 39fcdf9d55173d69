"""not_learning: the loop throws passes away, or goes on training in `eval()` mode."""

import collections
from collections.abc import Iterator
from typing import Any

from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.modes import EvalMode
from distlog.events.ranks import name_ranks
from distlog.events.zeroing import DiscardedPasses
from distlog.merge.rows import Typed

_LEAST_UPDATES = 3  # a script may skip an update or two, or evaluate just before one


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    for finder in (_discarded_passes, _eval_mode):
        if finding := finder(record, attempts[-1].number):
            yield finding.of_attempt(attempts[-1].number, len(attempts))


def _lasting_ranks(events: list[Typed[Any]]) -> list[int]:
    seen = {(rank, event.step) for event in events for rank in event.ranks}
    updates = collections.Counter(rank for rank, _ in seen)
    return sorted(rank for rank, count in updates.items() if count >= _LEAST_UPDATES)


def _discarded_passes(record: Record, attempt: int) -> Finding | None:
    events = record.typed(DiscardedPasses, attempt)
    if not (ranks := _lasting_ranks(events)):
        return None
    first = min(events, key=lambda event: event.step or 0)
    seen, at = first.data, f" ({first.data.site})" if first.data.site else ""
    return Finding(
        code="not_learning",
        severity=WARNING,
        ranks=ranks,
        step=first.step,
        summary=f"{seen.lost_passes:,} of the {seen.passes:,} backward passes of an update are"
        " thrown away, since the gradients are zeroed between them.",
        evidence=[
            f"In the first updates of {seen.optimizer} on {name_ranks(ranks)}, one line made all"
            f" the passes{at}, and only the passes after the zeroing reached the weights."
        ],
        advice="Call `zero_grad()` only after the optimizer's `step()`, not before each pass.",
    )


def _eval_mode(record: Record, attempt: int) -> Finding | None:
    events = record.typed(EvalMode, attempt)
    if not (ranks := _lasting_ranks(events)):
        return None
    of_first_rank = [event for event in events if ranks[0] in event.ranks]
    steps, seen = sorted({event.step or 0 for event in of_first_rank}), of_first_rank[0].data
    return Finding(
        code="not_learning",
        severity=WARNING,
        ranks=ranks,
        step=steps[0],
        summary=f"{seen.model} is trained in `eval()` mode on {name_ranks(ranks)}, so its"
        f" {listing(seen.layers)} layers act as in an evaluation.",
        evidence=[
            f"The model began in training mode, and was in `eval()` mode at {len(steps):,} sampled"
            f" updates from step {steps[0]:,} to step {steps[-1]:,}."
        ],
        advice="Call `model.train()` after each evaluation, on every rank that evaluates.",
    )


# Ranks record only these faults and not their absence, so a clear check claims neither.
CHECK = Check(Stage.MODEL_QUALITY, find, {"not_learning": Scope((), "")})
