"""diverging: the loss has risen and stayed high.

Many healthy losses rise too: a curriculum's, an opponent's, one whose weight is annealed in, one
of reinforcement learning. So a rise is a warning only with a cause, or where it is too large for
any of those. Other large rises are notes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.findings.learning.rise_causes import RiseCause, causes_of, range_test
from distlog.analysis.record import Record
from distlog.analysis.training.loss_rise import LEAST_STEPS, Rise, curve_of, rise_of
from distlog.analysis.training.metrics import Metric, losses

_CLEAR_RISE = 0.5  # of the lowest level's size
_LOST_SHARE = 0.25  # of what training had gained; a warm restart loses less
_LEARNED_SHARE = 0.8  # a loss that fell below this share of its start has learned something
# These three are multiples of the loss at the start, which an untrained model has.
_QUICK_AFTER_LEARNING, _QUICK, _AT_ANY_PACE = 3, 10, 1000
# A quick rise outruns this power of the step. Where targets grow steadily, as in reinforcement
# learning, a squared error grows with the second power.
_QUICK_POWER = 4
_SMALLEST_START = 0.1  # a distance from a copy of the model starts near 0, and rightly grows


class Divergence(NamedTuple):
    loss: Metric
    rise: Rise
    causes: list[RiseCause]
    severity: str

    @property
    def subject(self) -> str:
        return "the loss" if self.loss.name == "loss" else self.loss.name


def divergences(record: Record) -> list[Divergence]:
    """Returns the divergences of all attempts, the latest attempt first."""
    found = []
    for attempt in reversed(record.manifest.attempts):
        of_attempt = losses(record, attempt.number)
        for loss in of_attempt:
            rise = rise_of(curve_of(record, loss), loss.first)
            if rise:
                causes = causes_of(record, loss, rise)
                if severity := severity_of(loss, rise, causes, len(of_attempt) == 1):
                    if search := range_test(record, loss, rise.last_step):
                        causes, severity = [search], NOTE
                    found.append(Divergence(loss, rise, causes, severity))
    return found


def severity_of(loss: Metric, rise: Rise, causes: list[RiseCause], is_single: bool) -> str | None:
    """`is_single` says that the job has no other loss. None means that nothing is reported."""
    lost = rise.level - rise.low
    if lost <= max(_CLEAR_RISE * abs(rise.low), _LOST_SHARE * (rise.start - rise.low)):
        return None
    if any(cause.is_standing for cause in causes):
        return WARNING
    if rise.is_recovering:
        return None
    untrained = max(abs(rise.start), abs(rise.low), _SMALLEST_START)
    if causes or rise.floor > _AT_ANY_PACE * untrained:
        return WARNING
    if not is_single or rise.low < 0:  # it is a game's score or a return, whose level says nothing
        return None
    has_learned = rise.low < _LEARNED_SHARE * rise.start
    limit = untrained * (_QUICK_AFTER_LEARNING if has_learned else _QUICK)
    if rise.floor > limit and (rise.overflow_step is not None or _is_quick(loss, rise, limit)):
        return WARNING
    return NOTE if has_learned and rise.level > (rise.start + rise.low) / 2 else None


def _is_quick(loss: Metric, rise: Rise, limit: float) -> bool:
    reached = rise.first_step_above(limit)
    stretch = (reached - loss.first_step) / (rise.step - loss.first_step)
    return reached - rise.step <= LEAST_STEPS or rise.near_low * stretch**_QUICK_POWER < limit


def find(record: Record) -> Iterator[Finding]:
    attempts = len(record.manifest.attempts)
    for divergence in record.derived(divergences):
        yield _finding(divergence).of_attempt(divergence.loss.attempt, attempts)


def _finding(divergence: Divergence) -> Finding:
    _, rise, causes, severity = divergence
    course = f"{divergence.subject} has risen from {rise.low:.3g} to {rise.level:.3g}"
    finding = Finding(
        code="diverging",
        severity=severity,
        step=rise.step,
        summary=f"{course} since step {rise.step}, and has not come back.",
        advice="Go back to a checkpoint from before that step. Try a lower learning rate or"
        " gradient clipping, and look for a change in the data at that step.",
    )
    if causes:
        first = causes[0]
        finding.summary = f"{first.clause}, and {course} since step {rise.step}."
        finding.ranks, finding.advice = list(first.ranks), first.advice
        finding.evidence = [first.evidence]
        finding.evidence += [f"Also, {other.clause}. {other.evidence}" for other in causes[1:]]
    elif severity == NOTE:
        finding.advice = (
            "If the task or the loss's weights change as the job trains, nothing is wrong."
            " Otherwise, try a lower learning rate from a checkpoint before that step."
        )
    ending = f"is still high at step {rise.last_step}"
    if rise.overflow_step is not None:
        ending = f"is not finite from step {rise.overflow_step} on"
    finding.evidence.append(f"The loss began at {divergence.loss.first:.3g}, and {ending}.")
    if not causes:
        finding.evidence.append("The record shows no cause.")
    return finding


def _compared(record: Record) -> str:
    last = losses(record, record.manifest.attempts[-1].number)
    if not all(math.isfinite(loss.last) for loss in last):
        return "the loss had no lasting rise while it was still finite"
    return f"the loss had no lasting rise, in {counts.loss_steps(record)}"


_SCOPE = Scope((facts.trained_for(LEAST_STEPS),), _compared)
CHECK = Check(Stage.MODEL_QUALITY, find, {"diverging": _SCOPE})
