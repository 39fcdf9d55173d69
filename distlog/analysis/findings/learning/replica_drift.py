"""replica_drift: weights that should be equal on all replicas are not."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import CannotTell, Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.learning.drift_causes import drift_cause
from distlog.analysis.findings.sides import minority
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.training.weights import AnyCheck, by_updates, histories
from distlog.analysis.wording import count, listing
from distlog.events.collectives import CallSite
from distlog.events.layout import UNKNOWN
from distlog.events.learning import BufferSums, CheckedWeights, Checksums, SpotCheck
from distlog.events.ranks import name_ranks

# Of a weight's norm. Other hardware may round an update otherwise, which is far less than this.
_TOLERANCE = 1e-5
_MOST_METRICS = 32  # a smaller tensor may be as large as a bias by chance
_MOVES_WEIGHTS = ("all_reduce", "broadcast", "all_gather", "reduce")
_DIRECT = ("torch.distributed.distributed_c10d.", "torch.distributed._functional_collectives.")


class _Difference(NamedTuple):
    name: str
    sides: list[list[int]]  # of ranks with equal weights, the largest first


class _Comparison(NamedTuple):
    """The ranks' weights after the same number of updates."""

    step: int
    weights: CheckedWeights  # of the lowest rank
    is_wrapper_called: bool
    differing: int  # weights
    first: _Difference | None
    is_spot_check: bool


def find(record: Record) -> Iterator[Finding]:
    attempts, doubt = len(record.manifest.attempts), ""
    for attempt in reversed([one.number for one in record.manifest.attempts]):
        if unequal := _unequal_buffers(record, attempt):
            yield unequal.of_attempt(attempt, attempts)
            break
    for attempt, compared in record.derived(_compared_models):
        if not (compared and compared[-1].differing):
            continue
        sites = record.typed(CallSite, attempt)
        has_joined = any(site.data.joined for site in sites)
        first = compared[0].weights
        in_training = [site.data for site in sites if site.step is not None or has_joined]
        if by_hand := next((site for site in in_training if _averages(site, first)), None):
            doubt = f"the replicas differ, but {by_hand.site} may be averaging them on purpose"
        else:
            yield _finding(record, attempt, compared).of_attempt(attempt, attempts)
            return
    if doubt:
        raise CannotTell(doubt)


def last_equal_step(record: Record, attempt: int) -> int | None:
    """Returns the last step that began with equal weights, or None if they never diverged."""
    steps = [
        max((one.step for one in compared if not one.differing), default=0)
        for number, compared in record.derived(_compared_models)
        if number == attempt and compared and compared[-1].differing
    ]
    return min(steps, default=None)


def _unequal_buffers(record: Record, attempt: int) -> Finding | None:
    events, held = record.typed(BufferSums, attempt), collections.defaultdict(list)
    for event in events:
        for name, (values, total, norm) in event.data.buffers.items():
            held[name, event.data.model, event.data.ranks, values].append(
                (total, norm, event.ranks)
            )
    found = (
        _Difference(key[0], equal_ranks(figures)) for key, figures in held.items() if figures[1:]
    )
    if not (differences := [one for one in found if len(one.sides) > 1]):
        return None
    ranks, who = _outliers(differences[0].sides)
    names = list(dict.fromkeys(one.name for one in differences))
    return Finding(
        code="replica_drift",
        severity=ERROR,
        ranks=ranks,
        step=min(event.step or 0 for event in events),
        summary=f"the buffers of {name_ranks(ranks)} differ {who} from the start, in"
        f" {listing(names)}.",
        evidence=["Training does not change these buffers, so each rank has a different model."],
        advice="Use the same seed on every rank while the model is built, or broadcast the buffers."
        " After `to_empty()`, fill them again.",
    )


def _outliers(sides: list[list[int]]) -> tuple[list[int], str]:
    """Returns the ranks outside the majority, or all if there is none, and words for the rest."""
    most, second, *_ = sides
    whom = f"those of {name_ranks(most)}" if len(most) > len(second) else "each other"
    return minority(sides), f"from {whom}"


def _compared_models(record: Record) -> list[tuple[int, list[_Comparison]]]:
    """Returns each model's attempt and comparisons, the latest attempt first."""
    models = []
    for attempt, model in sorted(record.derived(histories), reverse=True):
        sites = record.typed(CallSite, attempt)
        # After `join()`, ranks have had different numbers of updates.
        end = min((site.step or 0 for site in sites if site.data.joined), default=math.inf)
        compared = list(filter(None, map(_compare, by_updates(record, attempt, model))))
        if compared and not compared[-1].differing:
            # A spot check can show that the replicas have diverged since, not that they are equal.
            later = map(_compare, by_updates(record, attempt, model, SpotCheck, compared[-1].step))
            compared += [one for one in later if one and one.differing]
        models.append((attempt, [one for one in compared if one.step < end]))
    return models


def _compare(checks: dict[int, AnyCheck]) -> _Comparison | None:
    """Returns None where no two of these ranks hold replicas."""
    # Ranks with the very same checksums are many, and are compared as one.
    alike = collections.defaultdict(list)
    for rank, check in checks.items():
        if check.of.groups:
            alike[id(check.of), id(check.sums)].append(rank)
    held = collections.defaultdict(list)
    for ranks in alike.values():
        _, of, sums = checks[ranks[0]]
        for place, total, norm in sums.figures():
            weight = of.weights[place]
            if weight.group >= 0:
                held[weight.name, of.groups[weight.group]].append((total, norm, ranks))
    if not any(sum(len(ranks) for *_, ranks in figures) > 1 for figures in held.values()):
        return None
    found = (
        _Difference(name, equal_ranks(figures))
        for (name, _), figures in held.items()
        if figures[1:]
    )
    differences = [one for one in found if len(one.sides) > 1]
    full = [check.sums for check in checks.values() if isinstance(check.sums, Checksums)]
    return _Comparison(
        step=min(check.step for check in checks.values()),
        weights=checks[min(checks)].of,
        is_wrapper_called=not full or any(sums.is_wrapper_called for sums in full),
        differing=len(differences),
        first=differences[0] if differences else None,
        is_spot_check=not full,
    )


def equal_ranks(
    figures: list[tuple[float, float, list[int]]], tolerance: float = _TOLERANCE
) -> list[list[int]]:
    """Groups ranks by their sum and norm of one weight, the largest group first."""
    broken = [r for total, _, ranks in figures if not math.isfinite(total) for r in ranks]
    sides, previous = [broken] if broken else [], None
    for total, norm, ranks in sorted(item for item in figures if math.isfinite(item[0])):
        if not previous or math.dist((total, norm), previous) > tolerance * norm:
            sides.append([])
        sides[-1] += ranks
        previous = total, norm
    return sorted(map(sorted, sides), key=len, reverse=True)


def moves_weights(site: CallSite) -> bool:
    """Says whether the call could copy or average weights."""
    is_on_gradients = site.issuer or (site.via or "").endswith(".backward")
    return not is_on_gradients and site.op in _MOVES_WEIGHTS and "float" in (site.dtype or "")


def _averages(site: CallSite, described: CheckedWeights) -> bool:
    """The script makes this call itself, on as many values as one weight or all of them have."""
    callers = " ".join([site.via or "", *site.stack])
    if "post_localSGD" in callers or "model_averaging" in callers:
        return True
    is_split = bool(described.pieces)
    if not moves_weights(site):
        return False
    if is_split and site.via and not site.via.startswith(_DIRECT):  # a layer or FSDP made the call
        return False
    sizes, values = [weight.values for weight in described.weights], site.first_values or 0
    fits_a_weight = values == sizes[0] or (values in sizes and values > _MOST_METRICS)
    return values > 1 and (fits_a_weight or values >= max(sizes))


def _finding(record: Record, attempt: int, compared: list[_Comparison]) -> Finding:
    equal = [place for place, one in enumerate(compared) if not one.differing]
    began = compared[equal[-1] + 1 if equal else 0]
    assert began.first
    name, (ranks, who) = began.first.name, _outliers(began.first.sides)
    when = f"by step {began.step}, when they were first compared"
    if equal:
        when = f"between steps {compared[equal[-1]].step} and {began.step}"
    advice = (
        "Look for code that changes or loads weights, or skips the optimizer's step, on some ranks"
        " only. Also look for gradients that change after the backward pass, or are never reduced."
    )
    last = compared[-1]
    at_least = "at least " if last.is_spot_check else ""
    evidence = [
        f"At step {last.step}, the last that was compared,"
        f" {at_least}{count(last.differing, 'weight')} still differed."
    ]
    if not equal:
        advice = f"Use the same seed on every rank while the model is built. {advice}"
    if not began.is_wrapper_called:
        evidence.append(
            "The model's distributed wrapper was never called, so it never reduced a gradient."
        )
        advice = "Call the wrapped model in training, not its `.module`."
    elif equal:
        one_of_each = sorted(side[0] for side in began.first.sides[:2])
        steps = range(compared[equal[-1]].step, began.step)
        if cause := drift_cause(record, attempt, one_of_each, steps):
            evidence, advice = [cause.evidence, *evidence], cause.advice
    return Finding(
        code="replica_drift",
        severity=ERROR,
        ranks=ranks,
        step=began.step,
        summary=f"the weights of {name_ranks(ranks)} diverged {who} {when}, first in {name}.",
        evidence=evidence,
        advice=advice,
    )


def _updated_replicas(record: Record) -> facts.Lack | None:
    if lack := facts.attached(record, "torch.weights", "torch.backward", "torch.optimizers"):
        return lack
    for model in record.derived(histories).values():
        last = model[0].last.sums
        if last.updates and last.passes > 1:
            return facts.Lack(f"no optimizer step was seen after the first {last.updates:,}")
    if any(len(compared) > 1 for _, compared in record.derived(_compared_models)):
        return None
    layout, described = axes.of_last_attempt(record), record.typed(CheckedWeights)
    is_understood = layout.sizes and layout.size(UNKNOWN) == 1 and described
    if is_understood and not any(event.data.groups for event in described):
        return facts.Lack("no two ranks hold the same part of the model", is_needless=True)
    return facts.Lack("no two ranks updated weights that are known to be replicas")


def _compared(record: Record) -> str:
    steps = {(at, one.step) for at, model in record.derived(_compared_models) for one in model}
    return (
        f"the replicas' weights were equal when last compared, after {count(len(steps), 'check')}"
    )


CHECK = Check(
    Stage.MODEL_QUALITY,
    find,
    {"replica_drift": Scope((facts.several_ranks, _updated_replicas), _compared)},
)
