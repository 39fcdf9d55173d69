"""Looks in the record for what made a loss rise."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.analysis.training.loss_rise import LEAST_STEPS, Rise, curve_of
from distlog.analysis.training.metrics import METRICS, Metric, all_metrics, losses
from distlog.analysis.training.zeroing import KeptGradients, kept_gradients
from distlog.events.learning import Optimizer
from distlog.events.metrics import FUSED_RATE, NORM, RATE
from distlog.events.ranks import name_ranks

_RATE_JUMP = 3  # times the highest rate before; a warm restart only goes back to that rate
_FIRST_STEPS = 10  # a warm-up's first changes are as large as a jump
# A range test raises the rate so many times over. Halfway it is below this share of its last rate,
# where a linear or quadratic warm-up is far above.
_SWEPT_RANGE, _SWEPT_MIDDLE = 100, 0.1
_NORM_GROWTH = 5  # times its usual level, which a hard stretch of data does not reach
_NORM_POINTS = 3  # in a row, since one large gradient is only a hard batch


class RiseCause(NamedTuple):
    clause: str  # it can begin a sentence, such as "the gradients are never zeroed"
    evidence: str
    advice: str
    is_standing: bool = False  # the fault is still there, so no recovery is to be expected
    ranks: tuple[int, ...] = ()


def causes_of(record: Record, loss: Metric, rise: Rise) -> list[RiseCause]:
    """Returns the causes of the rise, the most certain one first."""
    found = []
    if is_single := len(losses(record, loss.attempt)) == 1:
        kept = [one for one in kept_gradients(record, loss.attempt) if one.zeroed_by_step is None]
        found += [never_zeroed(one) for one in kept[:1]]
    lead_steps = max((rise.step - loss.first_step) // 10, LEAST_STEPS)
    steps = range(rise.step - lead_steps, rise.since[1].step + 1)
    # A new optimizer begins a new stage, whose task and loss may be others.
    if not any(one.step and one.step in steps for one in record.typed(Optimizer, loss.attempt)):
        found += rate_jumps(record, loss, steps[0], steps[-1])
    if is_single:  # else the record does not say whose gradients those are
        found += _norm_growth(record, loss, rise)
    return found


def never_zeroed(kept: KeptGradients) -> RiseCause:
    where = f" on {name_ranks(kept.ranks)}" if kept.ranks else ""
    how = "never zeroed" if kept.zeroed_by_step is None else "not zeroed after each update"
    return RiseCause(
        f"the gradients are {how}{where}",
        f"In {kept.updates:,} sampled updates of {kept.optimizer}, from step {kept.first_step} to"
        f" step {kept.last_step}, the backward pass added to the previous update's gradient.",
        "Call the optimizer's `zero_grad()` once for each `step()`.",
        is_standing=True,
        ranks=tuple(kept.ranks),
    )


def rate_jumps(record: Record, loss: Metric, from_step: int, to_step: int) -> Iterator[RiseCause]:
    """Yields the first jump of a rate in these steps, if there is one."""
    # A rate is recorded when it changes, so a window of many values is a ramp.
    query = f"""
        SELECT name, first_step, highest, max FROM (
            SELECT name, first_step, step, count, max, max(max) OVER (
                PARTITION BY name, rank ORDER BY place
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS highest
            FROM metrics WHERE attempt = {loss.attempt} AND source IN {RATE, FUSED_RATE}
        ) WHERE count = 1 AND highest > 0 AND max >= {_RATE_JUMP} * highest
            AND first_step >= {loss.first_step + _FIRST_STEPS}
            AND step BETWEEN {from_step} AND {to_step}
        ORDER BY first_step, name LIMIT 1"""
    for name, step, before, after in record.select(METRICS, query):
        yield RiseCause(
            f"the learning rate jumped to {after:.3g} at step {step}",
            f"Until then, {name!r} had been at most {before:.3g}.",
            "Check the schedule at that step, and go back to a checkpoint from before it.",
        )


def range_test(record: Record, loss: Metric, step: int) -> RiseCause | None:
    """Finds a rate that grew steadily by a factor up to this step, as a learning-rate finder's."""
    query = f"""SELECT min(min), max(max) FROM (
            SELECT *, lag(max) OVER (PARTITION BY name, rank ORDER BY place) AS before FROM metrics
            WHERE attempt = {loss.attempt} AND source = '{RATE}' AND first_step <= {step})
        GROUP BY name, rank
        HAVING bool_and(min > before) AND max(step) >= {step} AND sum(count) >= {LEAST_STEPS}
            AND max(max) >= {_SWEPT_RANGE} * min(min) AND median(value) < {_SWEPT_MIDDLE} * max(max)
        ORDER BY name, rank LIMIT 1"""
    for lowest, highest in record.select(METRICS, query):
        return RiseCause(
            "the learning rate has kept growing",
            f"The rate went from {lowest:.3g} to {highest:.3g} by step {step}, as in a range test.",
            "If the job searches for a learning rate, nothing is wrong. Otherwise, check the"
            " schedule.",
        )
    return None


def _norm_growth(record: Record, loss: Metric, rise: Rise) -> Iterator[RiseCause]:
    wanted = ("grad_norm", NORM, loss.attempt)
    for norm in record.derived(all_metrics):
        if (norm.name, norm.source, norm.attempt) != wanted:
            continue
        before = [p for p in curve_of(record, norm) if p.step < rise.step and math.isfinite(p.mean)]
        if len(before) < LEAST_STEPS:
            return
        usual = statistics.median_high(point.mean for point in before[len(before) // 2 :])
        grown = 0
        while before[-1 - grown].mean > _NORM_GROWTH * usual > 0 and grown < len(before) - 1:
            grown += 1
        if grown >= _NORM_POINTS:
            yield RiseCause(
                f"the gradient norm grew from step {before[-grown].step} on",
                f"The norm went from about {usual:.3g} to {before[-1].mean:.3g} while the loss was"
                " still low.",
                "Go back to a checkpoint from before that step, with a lower learning rate or"
                " tighter clipping.",
            )
