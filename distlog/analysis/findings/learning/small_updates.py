"""The part of not_learning that reads the size of the updates."""

import collections
import math
import statistics
from collections.abc import Iterator

from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.layers import Layer, Update, last_layers, together, typical_update
from distlog.analysis.training.metrics import all_metrics
from distlog.analysis.wording import listing, number
from distlog.events.layers import ClippedWhileScaled
from distlog.events.metrics import NORM, RATE

_LEAST_SAMPLES, _LEAST_STEPS = 3, 16  # of the measured updates, and from the first to the last
# An update below this share of the weights is at the limit of what float32 can hold.
_TINY_UPDATE = 1e-7
# A model that has converged has small gradients, and fine-tuning has rates from 5e-7 up.
_LIVE_GRADIENT, _TINY_RATE = 1e-3, 2e-7  # the first is a share of the weights' norm
_SLOW_UPDATE = 1e-5  # a share of the weights; it matters where a mistake is known to cause it
_TINY_LIMIT = 0.01  # a script that allows for the scale clips its true gradients far above this
_FEW_CHANGED = 0.05  # the share of a weight's values; those near 0 change at any rate
# A bias before a norm has a gradient of rounding errors, and rightly stands still.
_NOISE_GRADIENT = 0.02  # the share of the model's gradient, value for value


def _models(record: Record) -> list[list[Layer]]:
    models = collections.defaultdict(list)
    for layer in record.derived(last_layers):
        models[layer.model].append(layer)
    return list(models.values())


def _telling(updates: list[Update]) -> list[Update]:
    """Returns the updates that had a gradient and a rate, if there are enough to judge by."""
    kept = [one for one in updates if 0 < (one.gradient or 0) < math.inf and one.rate != 0]
    is_enough = len(kept) >= _LEAST_SAMPLES and kept[-1].step - kept[0].step >= _LEAST_STEPS
    return kept if is_enough else []


def _ranks(layers: list[Layer]) -> list[int]:
    return sorted(set().union(*(layer.ranks for layer in layers)))


def clipped_while_scaled(record: Record, attempt: int) -> Iterator[Finding]:
    """Finds a clip before `unscale_`, if the gradient norms show that it took effect."""
    clips = record.typed(ClippedWhileScaled, attempt)
    if not clips or not 0 < clips[0].data.max_norm < clips[0].data.scale * _TINY_LIMIT:
        return
    max_norm, scale = clips[0].data.max_norm, clips[0].data.scale
    norms = (m for m in record.derived(all_metrics) if (m.source, m.attempt) == (NORM, attempt))
    if not any(metric.max > max_norm for metric in norms):
        return
    for layers in _models(record):
        updates = _telling(together(layers))
        gradient = statistics.median(one.gradient or 0 for one in updates) if updates else math.inf
        if gradient > min(_TINY_LIMIT, 100 * max_norm / scale):  # overflows may lower the scale
            continue
        # Adam and its kin divide by the gradient's own size, which undoes most of the harm.
        is_slowed = "SGD" in updates[0].optimizer or typical_update(updates) < _SLOW_UPDATE
        effect = "updates are up to" if is_slowed else "the clipping limit is"
        yield Finding(
            code="not_learning",
            severity=WARNING if is_slowed else NOTE,
            ranks=sorted({rank for event in clips for rank in event.ranks}),
            step=clips[0].step,
            summary=f"gradients are clipped before `unscale_`, so {effect} {number(scale)} times"
            " too small.",
            evidence=[
                f"The gradients are clipped to a norm of {max_norm:g} while scaled, and reach the"
                f" optimizer with a norm of {gradient:.2g}.",
                f"An update changes the weights by {typical_update(updates):.1e} of their norm.",
            ],
            advice="Call `scaler.unscale_(optimizer)` before `clip_grad_norm_`.",
        )
        return


def _rounds_away(layer: Layer, model_gradients: dict[int, float]) -> bool:
    """Only torch's optimizers count: others may keep what is left over, or round at random."""
    updates = _telling([one for one in layer.updates if one.changed_share is not None])
    if not updates or not all(one.optimizer.startswith("torch.optim.") for one in updates):
        return False
    if any((one.changed_share or 0) > _FEW_CHANGED for one in updates):
        return False
    root = math.sqrt(layer.values)
    return any(
        (one.gradient or 0) / root > _NOISE_GRADIENT * model_gradients[one.step] for one in updates
    )


def rounded_away(record: Record) -> Iterator[Finding]:
    for layers in _models(record):
        root = math.sqrt(sum(layer.values for layer in layers))
        gradients = {one.step: (one.gradient or 0) / root for one in together(layers)}
        if not (lost := [layer for layer in layers if _rounds_away(layer, gradients)]):
            continue
        names, updates = [layer.name for layer in lost], lost[0].updates
        most = max(one.changed_share or 0 for one in updates)
        changed = f"at most {most:.1%} of its values" if most else "none of its values"
        rate = max(one.rate or 0 for one in updates)
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=_ranks(lost),
            summary=f"the updates of {listing(names)} round away, since the optimizer adds them to"
            f" {lost[0].dtype} weights with no float32 copy.",
            evidence=[
                f"{names[0]} has a gradient{f' and a rate of up to {rate:g}' if rate else ''}, and"
                f" {changed} changed in any of {len(updates)} sampled updates.",
                *([f"The weights are {listing(names, most=30)}."] if len(names) > 4 else []),
            ],
            advice="Keep the weights in float32, and compute in 16 bits with `torch.autocast` or"
            " FSDP's mixed precision.",
        )


def too_small(record: Record, attempt: int) -> Iterator[Finding]:
    """Finds a model whose largest update is next to nothing, though its gradients are not."""
    rates = (m for m in record.derived(all_metrics) if (m.source, m.attempt) == (RATE, attempt))
    if any(rate.first_step > 0 and rate.last < rate.first for rate in rates):
        return  # a resumed run may have only the end of a decay
    for layers in _models(record):
        updates = together(layers)
        live = [one for one in updates if (one.gradient or 0) > _LIVE_GRADIENT * one.weight]
        is_tiny = all(one.change < _TINY_UPDATE * one.weight for one in updates)
        is_damped = all(one.change < _TINY_RATE * (one.gradient or 0) for one in live)
        if not (is_tiny and is_damped and _telling(live)):
            continue
        largest = max(one.relative or 0 for one in updates)
        gradient = statistics.median(one.gradient or 0 for one in live)
        rate = max(one.rate or 0 for one in updates)
        yield Finding(
            code="not_learning",
            severity=WARNING,
            ranks=_ranks(layers),
            summary=f"the updates of {listing(layer.name for layer in layers)} are too small to"
            f" matter: none of {len(updates)} sampled updates was over {largest:.1e} of the"
            " weights' norm.",
            evidence=[
                f"Their gradients have a norm of about {gradient:.2g}"
                + (f", and their highest learning rate is {rate:g}." if rate else ".")
            ],
            advice="Check the learning rate, and the optimizer's other settings, such as `eps`.",
        )
