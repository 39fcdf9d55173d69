"""Asks whether the measured lookups could clearly be spread better than they are."""

import heapq
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from distlog.analysis.plans.replication import copies
from distlog.analysis.plans.shapes import (
    Key,
    Plan,
    SourcedPlan,
    Table,
    imbalance,
    lookup_balance,
    of_rank,
    on_device,
)
from distlog.analysis.plans.splits import ColumnSplit, splits
from distlog.events.sharding import DATA_PARALLEL, ROW_WISE

CLEARLY = 1.2  # how much busier the busiest rank must be than it need be
# A table's shape is worth changing only if that spares the busiest rank so many ids for each
# sample of its own batch. With fewer, lookups are a small part of any step.
_WORTH_RESHAPING_IDS = 8
_AS_BUSY = 0.95  # a rank with this share of the peak's lookups is one of the busiest


class Skew(NamedTuple):
    busiest: list[int]
    now: float  # the busiest rank's lookups over the mean
    possible: float
    splits: list[ColumnSplit]  # the tables that have to be cut by columns for that
    uneven: list[Table]  # the row-wise tables whose ids have to spread evenly for that


class _Piece(NamedTuple):
    work: float  # values read, since a lookup in a wide table costs more
    lookups: float
    size: float


def avoidable_skew(sourced: SourcedPlan) -> Skew | None:
    """Finds the least change that clearly helps: moving shards, cutting tables or spreading ids."""
    plan = sourced.plan
    now = lookup_balance(plan)
    if not now or now < CLEARLY:
        return None
    peak = max(rank.lookups or 0 for rank in plan.ranks)
    busiest = [rank.rank for rank in plan.ranks if (rank.lookups or 0) >= peak * _AS_BUSY]
    # Splitting has a price in communication, so only tables that fill a rank are split first.
    heavy = [s for s in splits(sourced, plan, 1.0) if s.table.sharding_type not in ROW_WISE]
    allowed = [split for split in heavy if not split.forbidden_by]
    halves = [s for s in splits(sourced, plan, 0.5) if s.table.sharding_type not in ROW_WISE]
    uneven = list(filter(_is_uneven, plan.tables))
    tried: dict[object, float | None] = {}  # several of these changes are often the same
    for cut, evened, is_reshaping in (
        ([], [], False),
        ([split for split in allowed if split.is_an_option], [], False),
        (allowed, [], True),
        (allowed, uneven, True),
        ([split for split in halves if not split.forbidden_by], uneven, True),
        (heavy, uneven, True),
    ):
        pieces = {split.table.key: split.pieces for split in cut}
        if (change := (frozenset(pieces.items()), bool(evened))) not in tried:
            tried[change] = _possible(sourced, pieces, evened)
        possible = tried[change]
        if not possible or now < possible * CLEARLY:
            continue
        spared = peak * (1 - possible / now) / (plan.measured_batch_size or 1)
        if spared >= _WORTH_RESHAPING_IDS or not is_reshaping:
            return Skew(busiest, now, possible, cut, evened)
    return None


def gain_ms(plan: Plan, skew: Skew) -> float:
    """Returns what a step would save if the measured times were as even as the lookups can be."""
    times = {rank.rank: rank.lookup_ms or 0 for rank in plan.ranks}
    possible_ms = skew.possible * sum(times.values()) / len(times)
    return max(max(times[rank] for rank in skew.busiest) - possible_ms, 0)


def _is_uneven(table: Table) -> bool:
    spread = imbalance([shard.lookups for shard in table.shards]) or 1
    return table.sharding_type in ROW_WISE and spread >= CLEARLY


def _possible(sourced: SourcedPlan, pieces: Mapping[Key, int], evened: list[Table]) -> float | None:
    """Returns the balance after placing the shards anew, or None unless that saves work too."""
    plan, call = sourced.plan, sourced.call
    work = {rank.rank: 0.0 for rank in plan.ranks}
    fixed = {rank.rank: _Piece(0, 0, 0) for rank in plan.ranks}
    unforeseen = dict(fixed)  # a planner takes every row-wise table to be even
    movable: list[_Piece] = []
    even = {table.key for table in evened}
    for table in plan.tables:
        stays = table.sharding_type in (DATA_PARALLEL, *ROW_WISE)
        lookups = table.lookups / len(table.shards)
        for shard, piece in zip(table.shards, _pieces(table, 1), strict=True):
            work[shard.rank] += piece.work
            if table.key in even or (call and table.sharding_type in ROW_WISE):
                excess = 0 if table.key in even else piece.lookups - lookups
                unforeseen[shard.rank] = _add(
                    unforeseen[shard.rank], _Piece(excess * table.dim, excess, 0)
                )
                piece = _Piece(lookups * table.dim, lookups, piece.size)
            if stays:
                fixed[shard.rank] = _add(fixed[shard.rank], piece)
        if not stays:
            movable += _pieces(table, pieces.get(table.key, 1))
    available = call.reservation.available if call and call.reservation else []
    room = {
        rank.rank: on_device(of_rank(available, rank.rank), plan.device)
        if available
        else rank.device_memory_bytes or float("inf")
        for rank in plan.ranks
    }
    loads = [_add(load, unforeseen[rank]) for load, rank in _place(movable, fixed, room)]
    if not loads or max(work.values()) < max(load.work for load in loads) * CLEARLY:
        return None
    return imbalance([load.lookups for load in loads])


def _pieces(table: Table, into: int) -> Iterator[_Piece]:
    parts = max(into * copies(table) // len(table.shards), 1)
    for shard in table.shards:
        lookups = (shard.lookups or 0) / parts
        size = (shard.estimated_device_bytes or shard.allocated_device_bytes or 0) / parts
        yield from [_Piece(lookups * table.dim, lookups, size)] * parts


def _add(load: _Piece, piece: _Piece) -> _Piece:
    return _Piece(load.work + piece.work, load.lookups + piece.lookups, load.size + piece.size)


def _place(
    pieces: list[_Piece], fixed: dict[int, _Piece], room: dict[int, float]
) -> list[tuple[_Piece, int]]:
    """Puts each piece on the idlest rank with room. Returns the loads, or [] if one has none."""
    ranks = sorted((load, rank) for rank, load in fixed.items())
    for piece in sorted(pieces, reverse=True):
        full = []
        while ranks and ranks[0][0].size + piece.size > room[ranks[0][1]]:
            full.append(heapq.heappop(ranks))
        if not ranks:
            return []
        heapq.heapreplace(ranks, (_add(ranks[0][0], piece), ranks[0][1]))
        for item in full:
            heapq.heappush(ranks, item)
    return ranks
