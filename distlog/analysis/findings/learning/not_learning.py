"""not_learning: trainable weights do not change, or change too little to matter."""

import collections
import math
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.learning import small_updates, zero_rates
from distlog.analysis.integrations import integrations
from distlog.analysis.record import Record
from distlog.analysis.training.layers import last_layers
from distlog.analysis.training.metrics import losses, skipped_steps, trained_steps
from distlog.analysis.training.weights import WeightHistory, histories
from distlog.analysis.wording import count, listing
from distlog.events.learning import Optimizer
from distlog.events.metrics import RATE

_LEAST_STEPS, _LONG_STEPS = 10, 50
_MOST_ACCUMULATED = 256  # backward passes before a first optimizer step
_LEAST_UPDATES = 16  # before weights that an optimizer holds count as standing still
_SOLVED_LOSS = 1e-6  # a model whose loss varies below this has nothing left to learn


def find(record: Record) -> Iterator[Finding]:
    """Names a cause where the record has one, and otherwise the weights that stand still."""
    attempts = record.manifest.attempts
    attempt = attempts[-1].number if attempts else 0
    rates, skipped = zero_rates.rates(record, attempt), skipped_steps(record, attempt)
    steps = trained_steps(record, attempt)
    found: list[Finding] = []
    if steps >= _LEAST_STEPS:
        found += zero_rates.stuck_at_zero(record, attempt, rates)
        found += zero_rates.often_zero(record, attempt, rates)
        found += small_updates.clipped_while_scaled(record, attempt)
    if skipped > max(steps / 2, _LONG_STEPS):
        found.append(_mostly_skipped(skipped, steps))
    of_loss = losses(record, attempt)
    last_step = max((loss.last_step for loss in of_loss), default=0)
    is_solved = bool(of_loss) and all(0 <= m.min < m.max < _SOLVED_LOSS for m in of_loss)
    has_zero_rate = any(one.is_stuck_at_zero for one in rates)
    is_held_back = _holds_back(rates, skipped, last_step)
    if not (_has_warning(found) or is_held_back):
        found += small_updates.rounded_away(record)
    models = {n: model for (at, n), model in record.derived(histories).items() if at == attempt}
    first_update = min((e.step or 0 for e in record.typed(Optimizer, attempt)), default=math.inf)
    for place, (_, model) in enumerate(sorted(models.items())):
        checked_step = model[0].last.step
        prefix = f"model_{place + 1}/" if place else ""  # as `metrics` names them
        # A model that no optimizer ran beside is a benchmark's, or still accumulates gradients.
        if model[0].checks >= _LEAST_STEPS and first_update < checked_step:
            found += _outside_optimizers(model, prefix)
        if skipped <= checked_step / 4:
            found += _never_stepped(model, prefix)
        is_explained = _has_warning(found) or is_solved or has_zero_rate
        if not (is_explained or _holds_back(rates, skipped, checked_step)):
            found += _standing_still(model, prefix)
    if not (_has_warning(found) or is_held_back):
        found += small_updates.too_small(record, attempt)
    for finding in found:
        yield finding.of_attempt(attempt, len(attempts))


def _has_warning(found: list[Finding]) -> bool:
    return any(finding.severity == WARNING for finding in found)


def _mostly_skipped(skipped: float, steps: int) -> Finding:
    return Finding(
        code="not_learning",
        severity=WARNING,
        summary=f"the GradScaler skipped {skipped:,.0f} of {steps:,} steps.",
        advice="The gradients overflow at any scale. Look for a log, division or root.",
    )


def _holds_back(rates: list[zero_rates.Rate], skipped: float, step: int) -> bool:
    """Says whether a warm-up, or steps that a scaler skipped, explain unchanged weights."""
    rising = [one for one in rates if one.source == RATE and one.is_rising]
    return any(one.last_step > step - _LEAST_UPDATES for one in rising) or skipped > step / 4


def _outside_optimizers(model: list[WeightHistory], prefix: str) -> Iterator[Finding]:
    """Finds unchanged weights in no optimizer. Weights that the script updates itself do change."""
    names: dict[str, list[int]] = collections.defaultdict(list)
    for history in model:
        _, described, last = history.last
        left_out = set(last.in_no_optimizer) - set(last.without_gradient)
        if history.compared > 2:
            for place in sorted(history.unmoved & left_out):
                names[prefix + described.weights[place].name] += history.ranks
    if names:
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=sorted({rank for ranks in names.values() for rank in ranks}),
            summary=f"no optimizer holds {listing(names)}, so the gradients are computed and never"
            " applied.",
            evidence=[f"The weights are {listing(names, most=30)}."] if len(names) > 4 else [],
            advice="Give these weights to the optimizer, and create it only after the model is"
            " complete. If they are meant to be frozen, call `requires_grad_(False)`, which also"
            " saves time and memory.",
        )


def _never_stepped(model: list[WeightHistory], prefix: str) -> Iterator[Finding]:
    """Finds an optimizer that is never stepped. It allows for one that starts late, as in a GAN."""
    names: dict[str, list[int]] = collections.defaultdict(list)
    for history in model:
        _, described, last = history.last
        if history.steps >= _LONG_STEPS or last.passes > _MOST_ACCUMULATED:
            idle = set(last.in_idle_optimizer) - set(last.without_gradient)
            for place in sorted(history.unmoved & idle):
                names[prefix + described.weights[place].name] += history.ranks
    if names:
        step, _, last = model[0].last
        span = f"{last.passes:,} backward passes" if not last.updates else f"{step + 1:,} steps"
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=sorted({rank for ranks in names.values() for rank in ranks}),
            summary=f"the optimizer of {listing(names)} is never stepped. The weights get"
            f" gradients, but did not change in {span}.",
            advice="Call `step()` on each optimizer. If the weights are meant to be frozen, call"
            " `requires_grad_(False)`, which also saves time and memory.",
        )


def _stands_still(history: WeightHistory) -> bool:
    """Says whether most of the model is unchanged. A few weights may be, as in an unused head."""
    _, described, last = history.last
    sizes = [weight.values for weight in described.weights]
    trained = sum(size for place, size in enumerate(sizes) if place not in last.frozen)
    is_most = 2 * sum(sizes[place] for place in history.unmoved) > trained
    return is_most and history.updates >= _LEAST_UPDATES


def _standing_still(model: list[WeightHistory], prefix: str) -> Iterator[Finding]:
    if not (stuck := list(filter(_stands_still, model))):
        return
    last, places = stuck[0].last, sorted(stuck[0].unmoved)
    why = "The weights get gradients, but these may be zero, too small, or cleared before the step."
    advice = "Check that `zero_grad()` is not called between `backward()` and `step()`."
    if set(places) <= set(last.sums.without_gradient):
        why = "The weights get no gradient."
        advice = "Look for a `detach()`, `.data` or `no_grad()` between these weights and the loss."
    names = listing(prefix + last.of.weights[place].name for place in places)
    yield Finding(
        code="not_learning",
        severity=WARNING,
        ranks=sorted(rank for history in stuck for rank in history.ranks),
        summary=f"most of the model did not change in {last.sums.updates:,} optimizer steps:"
        f" {names}.",
        evidence=[why],
        advice=advice,
    )


def _trained_weights(record: Record) -> facts.Lack | None:
    attempt = record.manifest.attempts[-1].number
    needed = ("torch.weights", "torch.backward", "torch.optimizers", "torch.layers", "metrics.loss")
    if lack := facts.attached(record, *needed):
        return lack
    steps = trained_steps(record, attempt)
    if not steps:
        return facts.Lack("no backward pass on a loss was recorded")
    if steps < _LEAST_STEPS:
        return facts.Lack(f"the job trained for only {count(steps, 'step')}")
    if not any(number == attempt for number, _ in record.derived(histories)):
        return facts.Lack("distlog could not tell which module holds the weights that are trained")
    can_measure = any(known.name == "torch.layers" for known in record.derived(integrations))
    return facts.require(
        can_measure or record.derived(last_layers),
        "the version of distlog that recorded this run did not measure updates",
    )


def _compared(record: Record) -> str:
    if not (measured := record.derived(last_layers)):
        return "the weights changed, though the size of their updates could not be measured"
    steps = {update.step for layer in measured for update in layer.updates}
    return (
        f"the updates of {count(len(measured), 'weight')} were large enough, in"
        f" {count(len(steps), 'sampled step')}"
    )


CHECK = Check(Stage.MODEL_QUALITY, find, {"not_learning": Scope((_trained_weights,), _compared)})
