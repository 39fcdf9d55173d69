"""not_learning: trainable weights do not change, since no optimizer moves them."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import METRICS, Metric, losses, skipped_steps
from distlog.analysis.training.weights import WeightHistory, histories
from distlog.analysis.wording import listing
from distlog.events.learning import FusedRate, Optimizer
from distlog.events.metrics import FUSED_RATE, RATE
from distlog.events.ranks import name_ranks

_LEAST_STEPS, _LONG_STEPS = 10, 50
_MOST_ACCUMULATED = 256  # backward passes before a first optimizer step
_LEAST_UPDATES = 16  # before weights that an optimizer holds count as standing still


class _Rate(NamedTuple):
    """The course of one learning rate on one rank."""

    name: str
    source: str
    rank: int
    last_step: int
    was_positive: bool
    ends_at_zero: bool
    is_stuck_at_zero: bool
    is_rising: bool


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    attempt = attempts[-1].number if attempts else 0
    rates, skipped = _rates(record, attempt), skipped_steps(record, attempt)
    steps = trained_steps(record, attempt)
    found = list(_zero_rates(record, attempt, rates)) if steps >= _LEAST_STEPS else []
    found += _stopped(rates, losses(record, attempt))
    if skipped > max(steps / 2, _LONG_STEPS):
        found.append(_mostly_skipped(skipped, steps))
    models = [model for (at, _), model in record.derived(histories).items() if at == attempt]
    first_update = min((e.step or 0 for e in record.typed(Optimizer, attempt)), default=math.inf)
    for model in models:
        last_step = model[0].last.step
        # A model that no optimizer ran beside is a benchmark's, or still accumulates gradients.
        if model[0].checks >= _LEAST_STEPS and first_update < last_step:
            found += _outside_optimizers(model)
        if not found and not _holds_back(rates, skipped, last_step):
            found += _standing_still(model)
    for finding in found:
        yield finding.of_attempt(attempt, len(attempts))


def trained_steps(record: Record, attempt: int) -> int:
    return max((loss.values for loss in losses(record, attempt)), default=0)


def _rates(record: Record, attempt: int) -> list[_Rate]:
    # A kernel has its default rate until the optimizer's first step gives it the script's.
    query = f"""
        SELECT name, source, rank, arg_max(step, place), bool_or(max != 0), arg_max(min, place) = 0,
            arg_max(max, place) = 0 AND bool_and(max = 0 OR (source = '{FUSED_RATE}' AND step = 0)),
            arg_max(value, place) > arg_max(value, place, 2)[2]
        FROM metrics WHERE attempt = {attempt} AND source IN {FUSED_RATE, RATE}
        GROUP BY name, source, rank"""
    return [_Rate(*row) for row in record.select(METRICS, query)]


def _zero_rates(record: Record, attempt: int, rates: list[_Rate]) -> Iterator[Finding]:
    tables = {
        (rank, event.data.series): event.data.tables
        for event in record.typed(FusedRate, attempt)
        for rank in event.ranks
    }
    for source in (FUSED_RATE, RATE):
        stuck = [one for one in rates if one.source == source and one.is_stuck_at_zero]
        if not stuck:
            continue
        ranks = sorted({one.rank for one in stuck})
        names = sorted({table for one in stuck for table in tables.get((one.rank, one.name), ())})
        what = f"the fused learning rate of {listing(names)}"
        advice = 'Set "learning_rate" in fused_params, or lr in apply_optimizer_in_backward.'
        if source == RATE:
            what = f"the learning rate {listing(sorted({repr(one.name) for one in stuck}))}"
            advice = "Check the rate, and that a warm-up's scheduler is stepped."
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=ranks,
            tables=names,
            summary=f"{what} stays 0 on {name_ranks(ranks)}, so those weights never change.",
            advice=advice,
        )


def _stopped(all_rates: list[_Rate], of_loss: list[Metric]) -> Iterator[Finding]:
    """Finds rates that were 0 for most of a run that is not short."""
    rates = [one for one in all_rates if one.source == RATE]
    last = max((loss.last_step for loss in of_loss), default=0)
    first = min((loss.first_step for loss in of_loss), default=0)
    since = max((one.last_step for one in rates), default=last)
    have_fallen = all(one.ends_at_zero for one in rates) and any(one.was_positive for one in rates)
    if have_fallen and last - since > max(since - first, _LONG_STEPS):
        yield Finding(
            code="not_learning",
            severity=WARNING,
            step=since,
            summary=f"every learning rate has been 0 since step {since}, and the job trained on to"
            f" step {last}.",
            advice="Give the scheduler the run's real number of steps, and step it that often.",
        )


def _mostly_skipped(skipped: float, steps: int) -> Finding:
    return Finding(
        code="not_learning",
        severity=WARNING,
        summary=f"the GradScaler skipped {skipped:,.0f} of {steps:,} steps.",
        advice="The gradients overflow at any scale. Look for a log, division or root.",
    )


def _holds_back(rates: list[_Rate], skipped: float, step: int) -> bool:
    """A rate that still rises may be too small to show, and a scaler may have skipped the steps."""
    rising = [one for one in rates if one.source == RATE and one.is_rising]
    return any(one.last_step > step - _LEAST_UPDATES for one in rising) or skipped > step / 4


def _outside_optimizers(model: list[WeightHistory]) -> Iterator[Finding]:
    """Weights that a script updates by hand, or through copies, do move."""
    names: dict[str, list[int]] = collections.defaultdict(list)
    for history in model:
        _, described, last = history.last
        left_out = set(last.in_no_optimizer) - set(last.without_gradient)
        if history.compared > 2:
            for place in sorted(history.unmoved & left_out):
                names[described.weights[place].name] += history.ranks
    if names:
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=sorted({rank for ranks in names.values() for rank in ranks}),
            summary=f"{listing(names)} {'get' if len(names) > 1 else 'gets'} gradients, but no"
            " optimizer holds them, and they never change.",
            evidence=[f"They are {listing(names, most=30)}."] if len(names) > 4 else [],
            advice="Give them to the optimizer, which must be made after the model is complete. If"
            " they are meant to be frozen, `requires_grad_(False)` also saves their gradients.",
        )


def _stands_still(history: WeightHistory) -> bool:
    """It takes most of a model: a bias before a norm, or an unused head, rightly stands still."""
    _, described, last = history.last
    sizes = [weight.values for weight in described.weights]
    trained = sum(size for place, size in enumerate(sizes) if place not in last.frozen)
    is_most = 2 * sum(sizes[place] for place in history.unmoved) > trained
    is_never_stepped = last.passes > _MOST_ACCUMULATED and not last.in_no_optimizer
    return is_most and (history.updates >= _LEAST_UPDATES or is_never_stepped)


def _standing_still(model: list[WeightHistory]) -> Iterator[Finding]:
    if not (stuck := list(filter(_stands_still, model))):
        return
    last, places = stuck[0].last, sorted(stuck[0].unmoved)
    why = (
        "They get gradients, which may be zero, or cleared before the step, or too small to count."
    )
    advice = "See that `zero_grad()` does not stand between `backward()` and `step()`."
    if not last.sums.updates:
        why = f"There were {last.sums.passes:,} backward passes."
        advice = "Call the optimizer's `step()`."
    elif set(places) <= set(last.sums.without_gradient):
        why = "They get no gradient."
        advice = "Look for a `detach()`, `.data` or `no_grad()` between them and the loss."
    yield Finding(
        code="not_learning",
        severity=WARNING,
        ranks=sorted(rank for history in stuck for rank in history.ranks),
        summary=f"{listing(last.of.weights[p].name for p in places)}, most of the model, did not"
        f" change in {last.sums.updates:,} optimizer steps.",
        evidence=[why],
        advice=advice,
    )


def _trained_weights(record: Record) -> facts.Lack | None:
    attempt = record.manifest.attempts[-1].number
    has_model = any(number == attempt for number, _ in record.derived(histories))
    needed = ("torch.weights", "torch.backward", "torch.optimizers", "metrics.loss")
    return facts.attached(record, *needed) or facts.require(
        has_model and trained_steps(record, attempt) >= _LEAST_STEPS,
        f"no model trained for {_LEAST_STEPS} steps",
    )


CHECK = Check(
    Stage.MODEL_QUALITY,
    find,
    {
        "not_learning": Scope(
            (_trained_weights,), "the weights that an optimizer holds have changed"
        )
    },
)
