"""Puts the ranks' views together into the job's layout. Every figure and finding asks here."""

import collections
import functools
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from distlog.analysis.record import Record
from distlog.analysis.training.weights import by_updates
from distlog.events.layout import CONTEXT, DATA, PIPELINE, TENSOR, UNKNOWN, RankLayout
from distlog.events.ranks import parse_ranks
from distlog.events.sharding import Sharding

_SHARING = (TENSOR, CONTEXT, PIPELINE)  # the axes along which ranks share a batch


@functools.lru_cache(4096)
def members(ranks: str) -> frozenset[int]:
    return frozenset(parse_ranks(ranks)) if ranks else frozenset()


@dataclass
class Layout:
    world_size: int
    views: dict[int, RankLayout] = field(default_factory=dict)  # by rank
    sizes: dict[str, int] = field(default_factory=dict)  # by axis; empty where nothing is known
    parameters: int | None = None
    frozen_parameters: int = 0
    has_whole_copies: bool = False  # along the unknown axis, so that it splits no weight

    def size(self, axis: str) -> int:
        return self.sizes.get(axis, 1)

    def group(self, rank: int, axis: str) -> frozenset[int]:
        view = self.views.get(rank)
        return members(view.groups.get(axis, "") if view else "")

    def takes_input(self, rank: int) -> bool:
        """A pipeline's later stages are given activations, and not the batch."""
        view = self.views.get(rank)
        return not view or not view.stages or 0 in view.stages

    def samples(self, by_rank: Mapping[int, float | None]) -> float | None:
        """Adds up the ranks' samples, or their rates, with a shared batch counted once."""
        known = [value for rank, value in by_rank.items() if value and self.takes_input(rank)]
        if not known:
            return None
        if not self.sizes:  # no model was found, so each rank's loader stands for itself
            return sum(known)
        if self.size(UNKNOWN) > 1 and not self.has_whole_copies:
            return None
        parts = self.size(TENSOR) if any(view.has_own_rows for view in self.views.values()) else 1
        return statistics.fmean(known) * parts * self.size(DATA) * self.size(UNKNOWN)

    def axis_of(self, ranks: Iterable[int]) -> str | None:
        """Returns the axis along which a group lies, or None if it spans several."""
        group = frozenset(ranks)
        if len(group) < 2 or not self.sizes:
            return None
        axes = (*_SHARING, DATA, UNKNOWN)
        return next((axis for axis in axes if group <= self.group(min(group), axis)), None)

    @property
    def text(self) -> str:
        axes = [f"{axis} {size:,}" for axis, size in self.sizes.items() if size > 1]
        parts = [" x ".join(axes)] if axes else []
        if self.parameters is not None:
            parts.append(f"{self.parameters:,} parameters")
            if self.frozen_parameters:
                parts[-1] += f" ({self.parameters - self.frozen_parameters:,} trained)"
        return ", ".join(parts)


def by_attempt(record: Record) -> dict[int, Layout]:
    attempts = record.manifest.attempts
    return {one.number: _layout(record, one.number, one.world_size) for one in attempts}


def of_last_attempt(record: Record) -> Layout:
    return record.derived(by_attempt)[record.manifest.attempts[-1].number]


def _layout(record: Record, attempt: int, world_size: int) -> Layout:
    events = record.typed(RankLayout, attempt)
    latest_first = sorted(events, key=lambda event: event.data.number, reverse=True)
    layout = Layout(max(world_size, 1))
    for event in latest_first:
        for rank in event.ranks:
            layout.views.setdefault(rank, event.data)
    if not layout.views:
        return layout
    distinct = {id(view): view for view in layout.views.values()}.values()
    seen = [_sizes(view, layout.world_size) for view in distinct]
    is_regular = all(sizes == seen[0] for sizes in seen)
    layout.sizes = seen[0] if is_regular else {UNKNOWN: layout.world_size}
    if layout.size(UNKNOWN) > 1:
        layout.has_whole_copies = _has_whole_copies(record, attempt, layout.world_size)
    _count_parameters(record, attempt, layout)
    return layout


def _sizes(view: RankLayout, world_size: int) -> dict[str, int]:
    groups = {axis: members(view.groups.get(axis, "")) for axis in (DATA, *_SHARING)}
    sizes = {axis: max(len(group), 1) for axis, group in groups.items()}
    for axis in _SHARING:  # gradients may be reduced over such an axis too
        if groups[axis] <= groups[DATA]:
            sizes[DATA] = max(sizes[DATA] // sizes[axis], 1)
    rest, left_over = divmod(world_size, math.prod(sizes.values()))
    if left_over:
        return {UNKNOWN: world_size}
    sizes[UNKNOWN] = rest
    return {axis: n for axis, n in sizes.items() if n > 1 or axis in (DATA, TENSOR, PIPELINE)}


def _has_whole_copies(record: Record, attempt: int, world_size: int) -> bool:
    """All ranks had the very same weights, as where a script averages gradients by hand."""
    checks = next(by_updates(record, attempt, 0), {})
    figures = {tuple(total for _, total, _ in one.sums.figures()) for one in checks.values()}
    return len(checks) == world_size and len(figures) == 1


def _count_parameters(record: Record, attempt: int, layout: Layout) -> None:
    first = min(layout.views)
    # A DTensor knows its whole size, whatever its mesh is for.
    is_placed = len(layout.group(first, UNKNOWN)) * layout.size(PIPELINE) >= layout.world_size
    if layout.size(UNKNOWN) > 1 and not (is_placed or layout.has_whole_copies):
        return
    stages = [layout.views.get(rank) for rank in layout.group(first, PIPELINE) or [first]]
    counted = collections.Counter[str]()
    for view in stages:
        if not view or view.parameters is None:
            return
        counted.update(all=view.parameters, frozen=view.frozen_parameters)
    tables = {
        (table.module, table.name): table.rows * table.dim
        for event in record.typed(Sharding, attempt)
        for table in event.data.tables
    }
    layout.parameters = counted["all"] + sum(tables.values())
    layout.frozen_parameters = counted["frozen"]
