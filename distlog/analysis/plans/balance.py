"""Asks whether the measured lookups could clearly be spread better than they are."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.plans.shapes import (
    DATA_PARALLEL,
    SourcedPlan,
    Table,
    imbalance,
    of_rank,
    on_device,
    total,
)
from distlog.events.sharding import ROW_WISE

_CLEARLY = 1.2  # how much busier the busiest rank must be than it need be


class Skew(NamedTuple):
    busiest: list[int]
    now: float  # the busiest rank's lookups over the mean
    possible: float


class _Piece(NamedTuple):
    work: float  # values read, since a lookup in a wide table costs more
    lookups: float
    size: float


def avoidable_skew(sourced: SourcedPlan) -> Skew | None:
    """Places the shards again, busiest first, within the planner's options and memory."""
    plan, call = sourced.plan, sourced.call
    now = imbalance([rank.lookups for rank in plan.ranks])
    if not now or now < _CLEARLY:
        return None
    work = {rank.rank: 0.0 for rank in plan.ranks}
    fixed = {rank.rank: _Piece(0, 0, 0) for rank in plan.ranks}
    pieces: list[_Piece] = []
    splits = _possible_splits(sourced)
    for table in plan.tables:
        for shard, piece in zip(table.shards, _pieces(table, 1), strict=True):
            work[shard.rank] += piece.work
            if _stays(table):
                fixed[shard.rank] = _add(fixed[shard.rank], piece)
        if not _stays(table):
            # Splitting has a price in communication, so only a table that is a load by itself.
            heavy = (total(table.shards, "lookups") or 0) * len(work) > total(plan.ranks, "lookups")
            pieces += _pieces(table, splits.get(table.key, 1) if heavy else 1)
    available = call.reservation.available if call and call.reservation else []
    room = {
        rank.rank: on_device(of_rank(available, rank.rank), plan.device)
        if available
        else rank.device_memory_bytes or float("inf")
        for rank in plan.ranks
    }
    loads = _place(pieces, fixed, room)
    possible = imbalance([load.lookups for load in loads]) if loads else None
    if not loads or not possible or now < possible * _CLEARLY:
        return None
    if max(work.values()) < max(load.work for load in loads) * _CLEARLY:
        return None
    peak = max(rank.lookups or 0 for rank in plan.ranks)
    return Skew([r.rank for r in plan.ranks if (r.lookups or 0) >= peak * 0.95], now, possible)


def _stays(table: Table) -> bool:
    return table.sharding_type in (DATA_PARALLEL, *ROW_WISE)


def _possible_splits(sourced: SourcedPlan) -> dict[tuple[str, str], int]:
    return {
        (table.module, table.name): max(
            (o.shard_count for o in table.options if o.sharding_type != DATA_PARALLEL), default=1
        )
        for table in (sourced.call.candidates if sourced.call else ())
    }


def _pieces(table: Table, into: int) -> Iterator[_Piece]:
    parts = max(into // len(table.shards), 1)
    for shard in table.shards:
        lookups = (shard.lookups or 0) / parts
        size = (shard.estimated_device_bytes or shard.allocated_device_bytes or 0) / parts
        yield from [_Piece(lookups * table.dim, lookups, size)] * parts


def _add(load: _Piece, piece: _Piece) -> _Piece:
    return _Piece(*(a + b for a, b in zip(load, piece, strict=True)))


def _place(
    pieces: list[_Piece], fixed: dict[int, _Piece], room: dict[int, float]
) -> list[_Piece] | None:
    ranks = sorted((load, rank) for rank, load in fixed.items())
    for piece in sorted(pieces, reverse=True):
        full = []
        while ranks and ranks[0][0].size + piece.size > room[ranks[0][1]]:
            full.append(heapq.heappop(ranks))
        if not ranks:
            return None
        heapq.heapreplace(ranks, (_add(ranks[0][0], piece), ranks[0][1]))
        for item in full:
            heapq.heappush(ranks, item)
    return [load for load, _ in ranks]
