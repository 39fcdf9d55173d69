"""Evictions per table, put together from the ranks' shards."""

import collections

import msgspec

from distlog.analysis.record import Record
from distlog.events.training import Eviction, Itep, ShardEviction


class Pass(msgspec.Struct, kw_only=True):
    attempt: int
    step: int | None
    iteration: int  # the module's own count, which a checkpoint restores
    evicted_rows: int
    evicted_share: float


class TableEvictions(msgspec.Struct, kw_only=True):
    name: str
    method: str
    rows: int
    logical_rows: int | None
    evicted_rows: int = 0
    passes: list[Pass] = []


def evictions(record: Record) -> list[TableEvictions]:
    tables = {
        ("itep", t.name): TableEvictions(
            name=t.name, method="itep", rows=t.rows, logical_rows=t.logical_rows
        )
        for event in record.typed(Itep)
        for t in event.data.tables
        if t.logical_rows != t.rows
    }
    for (method, name, attempt, iteration, _), (step, shards) in _passes(record).items():
        rows, logical = (sum(getattr(s, f) for s in shards) for f in ("rows", "logical_rows"))
        unannounced = TableEvictions(name=name, method=method, rows=rows, logical_rows=logical)
        table = tables.setdefault((method, name), unannounced)
        evicted = sum(shard.evicted_rows for shard in shards)
        table.evicted_rows += evicted
        table.passes.append(
            Pass(
                attempt=attempt,
                step=step,
                iteration=iteration,
                evicted_rows=evicted,
                evicted_share=evicted / max(table.rows, 1),
            )
        )
    return sorted(tables.values(), key=lambda table: (-table.evicted_rows, table.name))


_PassKey = tuple[str, str, int, int, int]


def _passes(record: Record) -> dict[_PassKey, tuple[int | None, list[ShardEviction]]]:
    """Row-wise shards add up. Column-wise shards and replicas repeat rows, and count once."""
    found: dict[_PassKey, tuple[int | None, dict[int, ShardEviction]]] = {}
    # Loading an earlier checkpoint repeats iterations, and each repeat is a pass of its own.
    repeats: collections.Counter[object] = collections.Counter()
    for event in record.typed(Eviction):
        for shard in event.data.shards:
            key = (event.data.method, shard.table, event.attempt, event.data.iteration)
            repeat = max(repeats[key, rank] for rank in event.ranks or [0])
            repeats.update((key, rank) for rank in event.ranks or [0])
            by_offset = found.setdefault((*key, repeat), (event.step, {}))[1]
            twin = by_offset.get(shard.row_offset, shard)
            by_offset[shard.row_offset] = max(twin, shard, key=lambda s: s.evicted_rows)
    return {key: (step, list(shards.values())) for key, (step, shards) in found.items()}
