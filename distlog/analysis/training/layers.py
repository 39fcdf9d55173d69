"""Each weight's gradient and updates, put together from the ranks' pieces."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from distlog.analysis.record import Record
from distlog.events.layers import Updated, UpdatedWeights, WeightUpdate
from distlog.merge.rows import Typed

T = TypeVar("T")
# A larger job's norms are estimated from so many of its ranks, and so many measured steps.
_MOST_RANKS, _MOST_STEPS = 32, 64
GRADIENT, UPDATE = "gradient norm", "relative update"
_Key = tuple[int, str, int]  # a weight's model, name and whole size


class Update(NamedTuple):
    """The norms of one update of one weight, or of several weights together."""

    step: int
    gradient: float | None
    weight: float
    change: float
    rate: float | None
    optimizer: str = ""
    changed_share: float | None = None  # of a 16-bit weight's values that have a gradient

    @property
    def relative(self) -> float | None:
        """A weight that starts at 0 has no relative update."""
        return self.change / self.weight if self.weight else None


class Layer(NamedTuple):
    name: str  # a second model's begin with model_2/
    model: int
    dtype: str
    values: int
    ranks: list[int]
    updates: list[Update]

    def series(self, which: str) -> list[tuple[int, float]]:
        """Returns the steps and values of GRADIENT or UPDATE."""
        pairs = ((u.step, u.gradient if which == GRADIENT else u.relative) for u in self.updates)
        return [(step, value) for step, value in pairs if value is not None]


class _Sums:
    """Sums over the ranks that were read. Replicas count in the squares and in the values alike."""

    __slots__ = (
        *("values", "with_gradient", "gradient", "weight", "change"),
        *("pushed", "changed", "rate", "optimizer"),
    )

    def __init__(self, rate: float | None, optimizer: str) -> None:
        self.values = self.with_gradient = self.pushed = self.changed = 0
        self.gradient = self.weight = self.change = 0.0
        self.rate, self.optimizer = rate, optimizer

    def update(self, step: int, values: int) -> Update:
        gradient = None
        if self.with_gradient:
            gradient = math.sqrt(self.gradient * values / self.with_gradient)
        weight, change = (math.sqrt(s * values / self.values) for s in (self.weight, self.change))
        share = self.changed / self.pushed if self.pushed else None
        return Update(step, gradient, weight, change, self.rate, self.optimizer, share)


def last_layers(record: Record) -> list[Layer]:
    attempts = record.manifest.attempts
    return layers(record, attempts[-1].number) if attempts else []


def layers(record: Record, attempt: int, ranks: Sequence[int] = ()) -> list[Layer]:
    """Returns them in the model's order. `ranks` narrows the ranks that they are estimated from."""
    lists = record.typed(UpdatedWeights, attempt)
    sums = _sums(record, attempt, lists, _ranks_to_read(lists, set(ranks)))
    holders: dict[_Key, list[tuple[Updated, list[int]]]] = collections.defaultdict(list)
    for event in lists:
        for weight in event.data.weights:
            holders[_key(weight)].append((weight, event.ranks))
    numbers = {model: at for at, model in enumerate(sorted({key[0] for key in holders}))}
    found = []
    for key, held in holders.items():
        if key in sums:
            model, name, values = key
            by_rank = _values_by_rank(held)
            values = values or sum(by_rank.values())
            updates = [one.update(step, values) for step, one in sorted(sums[key].items())]
            name = f"model_{numbers[model] + 1}/{name}" if numbers[model] else name
            found.append(Layer(name, model, held[-1][0].dtype, values, sorted(by_rank), updates))
    return found


def together(some: Iterable[Layer]) -> list[Update]:
    """Returns the norms over all these weights, at each step that measured any of them."""
    by_step = collections.defaultdict(list)
    for layer in some:
        for update in layer.updates:
            by_step[update.step].append(update)
    joined = []
    for step, updates in sorted(by_step.items()):
        gradients = [one.gradient for one in updates if one.gradient is not None]
        gradient = math.hypot(*gradients) if gradients else None
        weight = math.hypot(*(one.weight for one in updates))
        change = math.hypot(*(one.change for one in updates))
        rate = max((one.rate for one in updates if one.rate is not None), default=None)
        joined.append(Update(step, gradient, weight, change, rate, updates[0].optimizer))
    return joined


def typical_update(updates: list[Update]) -> float:
    """Returns the median of the relative updates."""
    known = [one.relative for one in updates if one.relative is not None]
    return statistics.median([share for share in known if not math.isnan(share)] or [0])


def _key(weight: Updated) -> _Key:
    return weight.model, weight.name, weight.whole_values


def _values_by_rank(held: list[tuple[Updated, list[int]]]) -> dict[int, int]:
    by_rank: dict[int, int] = {}
    for weight, ranks in held:
        by_rank.update(dict.fromkeys(ranks, weight.values))
    return by_rank


def spaced(items: list[T], most: int) -> list[T]:
    """Keeps the first, the last, and evenly spaced items between them."""
    if len(items) <= most:
        return items
    return [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


def _ranks_to_read(lists: list[Typed[UpdatedWeights]], wanted: set[int]) -> set[int]:
    """Takes some of the ranks of each list of names, since a pipeline's stages have their own."""
    alike: dict[tuple[str, ...], set[int]] = collections.defaultdict(set)
    for event in lists:
        ranks = wanted.intersection(event.ranks) if wanted else event.ranks
        alike[tuple(weight.name for weight in event.data.weights)].update(ranks)
    return {rank for ranks in alike.values() for rank in spaced(sorted(ranks), _MOST_RANKS)}


def _events(record: Record, attempt: int, ranks: set[int]) -> Iterable[Typed[WeightUpdate]]:
    where = f"attempt = {attempt} AND list_has_any(ranks, {sorted(ranks)})"
    rows = record.rows_of(WeightUpdate.kind)
    query = f"""SELECT list(DISTINCT step ORDER BY step) FROM {rows.source}
        WHERE kind = '{WeightUpdate.kind}' AND step IS NOT NULL AND {where}
        GROUP BY TRY_CAST(data ->> 'of' AS BIGINT)"""
    steps = {step for (taken,) in rows.fetch(query) for step in spaced(taken, _MOST_STEPS)}
    if not steps:
        return ()
    return rows.typed(WeightUpdate, where=f"{where} AND step IN {sorted(steps)}")


def _sums(
    record: Record, attempt: int, lists: list[Typed[UpdatedWeights]], ranks: set[int]
) -> dict[_Key, dict[int, _Sums]]:
    sums: dict[_Key, dict[int, _Sums]] = collections.defaultdict(dict)
    named = {(rank, e.data.number): e.data for e in lists for rank in ranks.intersection(e.ranks)}
    for event in _events(record, attempt, ranks) if ranks else ():
        keys = ((rank, event.data.of) for rank in ranks.intersection(event.ranks))
        of_ranks = [named[key] for key in keys if key in named]
        # Replicas record one and the same event, which is read once.
        counts = collections.Counter(map(id, of_ranks))
        for listed in {id(one): one for one in of_ranks}.values():
            _add(sums, listed, event.data, event.step or 0, counts[id(listed)])
    return sums


def _add(
    sums: dict[_Key, dict[int, _Sums]],
    listed: UpdatedWeights,
    update: WeightUpdate,
    step: int,
    ranks: int,
) -> None:
    changed = {place: counts for place, *counts in update.changed}
    rates = dict(enumerate(update.rates))
    rows = zip(listed.weights, update.gradients, update.weights, update.updates, strict=False)
    for place, (about, gradient, weight, change) in enumerate(rows):
        if about.values <= 0:
            continue
        by_step = sums[_key(about)]
        if not (one := by_step.get(step)):
            one = by_step[step] = _Sums(rates.get(about.group), listed.optimizer)
        one.values += ranks * about.values
        one.weight += ranks * weight * weight
        one.change += ranks * change * change
        if gradient is not None:
            one.with_gradient += ranks * about.values
            one.gradient += ranks * gradient * gradient
        if counts := changed.get(place):
            one.pushed += ranks * counts[0]
            one.changed += ranks * counts[1]
