"""not_learning: trainable weights do not change, since no optimizer moves them."""

import collections
import math
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import Series, all_series, losses
from distlog.analysis.training.weights import WeightCheck, weight_checks
from distlog.analysis.wording import listing
from distlog.events.learning import FusedRate, Optimizer
from distlog.events.metrics import FUSED_RATE, LOSS, RATE, SCALER, SKIPPED_STEPS
from distlog.events.ranks import name_ranks

_LEAST_STEPS, _LONG_STEPS = 10, 50
_MOST_ACCUMULATED = 256  # backward passes before a first optimizer step
_LEAST_UPDATES = 16  # before weights that an optimizer holds count as standing still


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    attempt = attempts[-1].number if attempts else 0
    series = [one for one in record.derived(all_series) if one.attempt == attempt]
    steps = trained_steps(record, attempt)
    found = list(_zero_rates(record, attempt, series)) if steps >= _LEAST_STEPS else []
    found += _stopped(series, steps)
    models = [own for (at, _), own in record.derived(weight_checks).items() if at == attempt]
    first_update = min((e.step or 0 for e in record.typed(Optimizer, attempt)), default=math.inf)
    for checks in models:
        last = checks[min(checks)][-1]
        # A model that no optimizer ran beside is a benchmark's, or still accumulates gradients.
        if len(checks[min(checks)]) >= _LEAST_STEPS and first_update < last.step:
            found += _outside_optimizers(checks)
        if not found and not _holds_back(series, last.step):
            found += _standing_still(checks)
    for finding in found:
        yield finding.of_attempt(attempt, len(attempts))


def trained_steps(record: Record, attempt: int) -> int:
    return max((sum(w.values for w in s.windows) for s in losses(record, attempt)), default=0)


def _zero_rates(record: Record, attempt: int, series: list[Series]) -> Iterator[Finding]:
    tables = {
        (rank, event.data.series): event.data.tables
        for event in record.typed(FusedRate, attempt)
        for rank in event.ranks
    }
    for source in (FUSED_RATE, RATE):
        # A kernel has its default rate until the optimizer's first step gives it the script's.
        stuck = [
            one
            for one in series
            if one.source == source
            and one.windows[-1].max == 0
            and all(w.max == 0 or (source == FUSED_RATE and w.last_step == 0) for w in one.windows)
        ]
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


def _skipped(series: list[Series]) -> float:
    counts = (one for one in series if (one.source, one.name) == (SCALER, SKIPPED_STEPS))
    return max((one.windows[-1].max for one in counts), default=0)


def _stopped(series: list[Series], steps: int) -> Iterator[Finding]:
    """In most of a run that is not short."""
    rates = [one for one in series if one.source == RATE]
    last = max((one.windows[-1].last_step for one in series if one.source == LOSS), default=0)
    first = min((one.windows[0].first_step for one in series if one.source == LOSS), default=0)
    since = max((one.windows[-1].last_step for one in rates), default=last)
    have_fallen = all(one.windows[-1].min == 0 for one in rates) and any(
        window.max for one in rates for window in one.windows
    )
    if have_fallen and last - since > max(since - first, _LONG_STEPS):
        yield Finding(
            code="not_learning",
            severity=WARNING,
            step=since,
            summary=f"every learning rate has been 0 since step {since}, and the job trained on to"
            f" step {last}.",
            advice="Give the scheduler the run's real number of steps, and step it that often.",
        )
    if _skipped(series) > max(steps / 2, _LONG_STEPS):
        yield Finding(
            code="not_learning",
            severity=WARNING,
            summary=f"the GradScaler skipped {_skipped(series):,.0f} of {steps:,} steps.",
            advice="The gradients overflow at any scale. Look for a log, division or root.",
        )


def _holds_back(series: list[Series], step: int) -> bool:
    """A rate that still rises may be too small to show, and a scaler may have skipped the steps."""
    ends = [one.windows[-2:] for one in series if one.source == RATE and len(one.windows) > 1]
    is_rising = any(a.mean < b.mean and b.last_step > step - _LEAST_UPDATES for a, b in ends)
    return is_rising or _skipped(series) > step / 4


def _unmoved(own: list[WeightCheck]) -> tuple[list[WeightCheck], set[int]]:
    """The checks that have the last one's weights, and the places of those that never changed."""
    alike = [check for check in own if check.of is own[-1].of]
    last = alike[-1].sums
    places = {
        place
        for place, weight in enumerate(alike[-1].of.weights)
        if weight.values
        and all(c.sums.sums[place] == last.sums[place] for c in alike)
        and all(c.sums.norms[place] == last.norms[place] for c in alike)
    }
    return alike, places - {place for check in alike for place in check.sums.frozen}


def _outside_optimizers(checks: dict[int, list[WeightCheck]]) -> Iterator[Finding]:
    """Weights that a script updates by hand, or through copies, do move."""
    names: dict[str, list[int]] = collections.defaultdict(list)
    for rank, own in sorted(checks.items()):
        alike, unmoved = _unmoved(own)
        last = alike[-1].sums
        if len(alike) > 2:
            for place in sorted(unmoved & set(last.in_no_optimizer) - set(last.without_gradient)):
                names[alike[-1].of.weights[place].name].append(rank)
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


def _standing_still(checks: dict[int, list[WeightCheck]]) -> Iterator[Finding]:
    """Only most of a model: a bias before a norm, or a head that is not used, rightly does."""
    stuck: dict[int, tuple[WeightCheck, list[int]]] = {}
    for rank, own in sorted(checks.items()):
        alike, unmoved = _unmoved(own)
        last = alike[-1]
        trained = [w for place, w in enumerate(last.of.weights) if place not in last.sums.frozen]
        is_most = 2 * sum(last.of.weights[p].values for p in unmoved) > sum(
            w.values for w in trained
        )
        is_never_stepped = last.sums.passes > _MOST_ACCUMULATED and not last.sums.in_no_optimizer
        has_had_time = last.sums.updates - alike[0].sums.updates >= _LEAST_UPDATES
        if is_most and (has_had_time or is_never_stepped):
            stuck[rank] = last, sorted(unmoved)
    if not stuck:
        return
    last, places = stuck[min(stuck)]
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
        ranks=sorted(stuck),
        summary=f"{listing(last.of.weights[p].name for p in places)}, most of the model, did not"
        f" change in {last.sums.updates:,} optimizer steps.",
        evidence=[why],
        advice=advice,
    )


def _trained_weights(record: Record) -> facts.Lack | None:
    attempt = record.manifest.attempts[-1].number
    has_model = any(number == attempt for number, _ in record.derived(weight_checks))
    needed = ("torch.weights", "torch.backward", "torch.optimizers", "metrics.loss")
    return facts.attached(record, *needed) or facts.require(
        has_model and trained_steps(record, attempt) >= _LEAST_STEPS,
        f"no wrapped model trained for {_LEAST_STEPS} steps",
    )


CHECK = Check(Stage.MODEL_QUALITY, find, {"not_learning": (_trained_weights,)})
