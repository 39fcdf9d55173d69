"""Works out from the sampled batches how many ids each table and each shard gets."""

import collections
import itertools
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from distlog.analysis.plans.replication import copies
from distlog.analysis.plans.shapes import Drift, Shard, Table
from distlog.events.measured import Inputs, Served
from distlog.events.sharding import DATA_PARALLEL, ROW_WISE
from distlog.merge.rows import Typed

ByRank = Mapping[int, Mapping[str, float]]  # ids a step, by rank and feature
_Sampled = Sequence[Typed[Inputs]] | Sequence[Typed[Served]]
_LONGEST_GAP = 512  # steps between two samples
# Batches vary, so ids per sample have drifted only if they differ by this factor and this count.
_DRIFT_RATIO, _DRIFT_IDS = 1.5, 1.0
_SETTLED_SAMPLES = 3  # the last ones must all agree, so that one odd batch is no drift


class _Counts:
    """Adds up batches. A feature has one bag for each sample, except in a variable batch."""

    def __init__(self) -> None:
        self.samples = 0.0
        self.ids: dict[str, float] = collections.defaultdict(float)
        self.fewer_bags: dict[str, float] = collections.defaultdict(float)  # than samples

    def add(self, other: "Inputs | _Counts", times: float) -> None:
        if isinstance(other, Inputs):
            fewer: Mapping[str, float] = {f: other.samples - n for f, n in other.bags.items()}
        else:
            fewer = other.fewer_bags
        self.samples += other.samples * times
        for sums, counts in ((self.ids, other.ids), (self.fewer_bags, fewer)):
            for feature, count in counts.items():
                sums[feature] += count * times

    def bags_of(self, feature: str) -> float:
        return self.samples - self.fewer_bags.get(feature, 0)

    def ids_a_bag(self, feature: str) -> float:
        return self.ids.get(feature, 0) / (self.bags_of(feature) or 1)


def add(
    tables: Collection[Table],
    inputs: list[Typed[Inputs]],
    served: ByRank,
    last_step: int | None,
    ranks: int,
) -> None:
    """Sets each table's ids and lookups. All `ranks` send ids, even if only some were sampled."""
    weight = _steps_by_sample(inputs, last_step)
    by_step: dict[int | None, _Counts] = collections.defaultdict(_Counts)
    for event in inputs:
        by_step[event.step].add(event.data, len(event.ranks))
    run = _Counts()
    for step, counts in by_step.items():
        run.add(counts, weight[step])
    if not run.samples:
        return
    batches = sum(len(event.ranks) * weight[event.step] for event in inputs)
    usual = {feature: count / batches for feature, count in run.ids.items()}
    replicated = [f for t in tables if t.sharding_type == DATA_PARALLEL for f in t.features]
    sent = means(inputs, last_step, set(replicated))
    steps = sorted(step for step, counts in by_step.items() if step is not None and counts.samples)
    for table in tables:
        table.ids_per_sample = {f: round(run.ids_a_bag(f), 9) for f in table.features}
        if any(run.fewer_bags.get(feature) for feature in table.features):
            table.batch_sizes = {f: round(run.bags_of(f) / batches, 9) for f in table.features}
        table.drift = _drift({s: sum(map(by_step[s].ids_a_bag, table.features)) for s in steps})
        set_lookups(table, ranks, usual, sent, _as_served(table, served))


def _steps_by_sample(events: _Sampled, last_step: int | None) -> dict[int | None, float]:
    """Samples thin out as a run goes on, so each stands for the steps that are nearest to it."""
    steps = sorted({event.step for event in events if event.step is not None})
    weights: dict[int | None, float] = {None: 1.0}
    if steps:
        # Had the module been in use for longer, it would have been sampled again.
        reach = steps[-1] + min(steps[-1] - steps[0], _LONGEST_GAP)
        end = max(min(last_step or 0, reach), steps[-1])
        edges = [steps[0] - 0.5, *((a + b) / 2 for a, b in itertools.pairwise(steps)), end + 0.5]
        weights |= {s: b - a for s, (a, b) in zip(steps, itertools.pairwise(edges), strict=True)}
    return weights


def means(events: _Sampled, last_step: int | None, features: set[str]) -> ByRank:
    weight = _steps_by_sample(events, last_step)
    sums: dict[int, dict[str, list[float]]] = collections.defaultdict(dict)
    for event in events:
        for rank in event.ranks:
            for feature in features.intersection(event.data.ids):
                ids_and_steps = sums[rank].setdefault(feature, [0, 0])
                ids_and_steps[0] += event.data.ids[feature] * weight[event.step]
                ids_and_steps[1] += weight[event.step]
    return {
        r: {f: ids / steps for f, (ids, steps) in by_feature.items()}
        for r, by_feature in sums.items()
    }


def _drift(by_step: dict[int, float]) -> Drift | None:
    """Finds a drift only where each of the last samples lies far outside all of the first ones."""
    steps, values = list(by_step), list(by_step.values())
    if len(values) < 2 * _SETTLED_SAMPLES + 2:
        return None
    first, last = values[: _SETTLED_SAMPLES + 2], values[-_SETTLED_SAMPLES:]
    low, high = sorted((first, last), key=max)
    if min(high) < max(max(low) * _DRIFT_RATIO, max(low) + _DRIFT_IDS):
        return None
    before, after = statistics.median(first), values[-1]
    unchanged = max(i for i, v in enumerate(values) if abs(v - before) <= abs(after - before) / 4)
    return Drift(
        before=before,
        after=after,
        last_step_before=steps[unchanged],
        first_step_after=steps[unchanged + 1],
    )


def _of_table(table: Table, ids: Mapping[str, float]) -> float:
    return sum(ids.get(feature, 0) for feature in table.features)


def _as_served(table: Table, served: ByRank) -> Callable[[Shard, float], float]:
    def reaching(shard: Shard, everyones: float) -> float:
        if shard.rank in served:
            return _of_table(table, served[shard.rank])
        return everyones * shard.sizes[0] / table.rows

    return reaching


def set_lookups(
    table: Table,
    ranks: int,
    usual: Mapping[str, float],
    sent: ByRank,
    reaching: Callable[[Shard, float], float],
) -> None:
    """`usual` is the mean of all `ranks`. `reaching` gives the ids that reach a row-wise shard."""
    # Each replica of a table, as under DMPCollection, serves its own group's ids.
    everyones = _of_table(table, usual) * ranks / copies(table)
    for shard in table.shards:
        if table.sharding_type == DATA_PARALLEL:
            ids = _of_table(table, sent.get(shard.rank, usual))
        elif table.sharding_type in ROW_WISE:
            ids = reaching(shard, everyones)
        else:
            ids = everyones
        shard.lookups = round(ids * shard.sizes[1] / table.dim, 9)
