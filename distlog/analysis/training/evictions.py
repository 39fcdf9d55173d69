"""One timeline for each ITEP or ZCH table, put together from the ranks' shards."""

import bisect
import collections
import itertools
from dataclasses import dataclass, field

import msgspec

from distlog.analysis.plans import current_plan
from distlog.analysis.plans.shapes import total
from distlog.analysis.record import Record
from distlog.events.training import Eviction, Itep, Remapping, ShardEviction

_Key = tuple[str, str]  # method and table


class EvictionPass(msgspec.Struct, kw_only=True):
    attempt: int
    step: int | None
    iteration: int  # the module's own count, which a checkpoint restores
    evicted_rows: int
    evicted_share: float  # of the physical rows
    occupancy: float | None = None
    unmapped_share: float | None = None  # of the ids sampled from this pass until the next
    resets_rows: bool | None = None  # whether ITEP gave the evicted rows fresh weights


class ShardUse(msgspec.Struct, kw_only=True):
    """What one rank holds of a table."""

    rank: int
    rows: int
    occupancy: float  # at its last pass
    ids_share: float  # of all ranks' sampled ids
    unmapped_share: float | None


class TableEvictions(msgspec.Struct, kw_only=True):
    name: str
    method: str  # itep, zch or hash_zch
    rows: int
    logical_rows: int | None
    evicted_rows: int = 0
    occupancy: float | None = None  # at the last pass
    unmapped_share: float | None = None  # in the later half of the samples; ZCH's overflow
    saved_bytes: int | None = None  # against a table of `logical_rows`, net of the buffers
    passes: list[EvictionPass] = []
    shards: list[ShardUse] = []


@dataclass
class _Shards:
    """One pass. Row-wise shards add up; column-wise ones and replicas repeat rows."""

    step: int | None
    by_offset: dict[int, ShardEviction] = field(default_factory=dict)
    buffer_bytes: int = 0
    resets_rows: bool | None = None


def evictions(record: Record) -> list[TableEvictions]:
    tables = {
        ("itep", t.name): TableEvictions(
            name=t.name, method="itep", rows=t.rows, logical_rows=t.logical_rows
        )
        for event in record.typed(Itep)
        for t in event.data.tables
        if t.logical_rows != t.rows
    }
    buffers: dict[_Key, int] = {}
    for (key, attempt, iteration, _), seen in _passes(record).items():
        shards = list(seen.by_offset.values())
        rows = sum(shard.rows for shard in shards)
        logical = _total(shards, "logical_rows") if key[0] == "itep" else shards[0].logical_rows
        unannounced = TableEvictions(name=key[1], method=key[0], rows=rows, logical_rows=logical)
        table = tables.setdefault(key, unannounced)
        table.rows, buffers[key] = (
            max(table.rows, rows),
            max(buffers.get(key, 0), seen.buffer_bytes),
        )
        evicted = _total(shards, "evicted_rows")
        table.evicted_rows += evicted
        table.occupancy = _total(shards, "used_rows") / max(rows, 1)
        table.passes.append(
            EvictionPass(
                attempt=attempt,
                step=seen.step,
                iteration=iteration,
                evicted_rows=evicted,
                evicted_share=evicted / max(rows, 1),
                occupancy=table.occupancy,
                resets_rows=seen.resets_rows if evicted else None,
            )
        )
    _add_unmapped(record, tables)
    _add_shards(record, tables)
    _add_savings(record, tables, buffers)
    return sorted(tables.values(), key=lambda table: (-table.evicted_rows, table.name))


def _total(shards: list[ShardEviction], name: str) -> int:
    return sum(getattr(shard, name) or 0 for shard in shards)


def _passes(record: Record) -> dict[tuple[_Key, int, int, object], _Shards]:
    found: dict[tuple[_Key, int, int, object], _Shards] = {}
    # Loading an earlier checkpoint repeats iterations, and each repeat is a pass of its own.
    repeats: collections.Counter[object] = collections.Counter()
    for event in record.typed(Eviction):
        for shard in event.data.shards:
            key = ((event.data.method, shard.table), event.attempt, event.data.iteration)
            places = [(key, event.step, rank) for rank in event.ranks or [0]]
            repeat = max(repeats[place] for place in places)
            repeats.update(places)
            seen = found.setdefault((*key, (event.step, repeat)), _Shards(event.step))
            seen.resets_rows = seen.resets_rows or event.data.resets_rows
            twin = seen.by_offset.get(shard.row_offset, shard)
            seen.by_offset[shard.row_offset] = max(twin, shard, key=lambda s: s.evicted_rows)
            seen.buffer_bytes += shard.buffer_bytes * len(event.ranks)
    return found


def _add_unmapped(record: Record, tables: dict[_Key, TableEvictions]) -> None:
    samples: dict[_Key, dict[tuple[int, int, int], list[int]]] = collections.defaultdict(dict)
    for event in record.typed(Remapping):
        at = (event.attempt, event.step or 0, event.data.iteration)
        for seen in event.data.tables:
            counts = samples[event.data.method, seen.table].setdefault(at, [0, 0])
            counts[0] += seen.unmapped * len(event.ranks)
            counts[1] += seen.ids * len(event.ranks)
    for key in samples.keys() & tables.keys():
        table, ordered = tables[key], sorted(samples[key].items())
        table.passes.sort(key=_moment)
        moments, by_pass = list(map(_moment, table.passes)), collections.defaultdict(list)
        for at, counts in ordered:
            by_pass[bisect.bisect_right(moments, at) - 1].append(counts)
        before_any_pass = by_pass.pop(-1, [])  # ZCH starts empty, so these all overflow
        for index, of_pass in by_pass.items():
            table.passes[index].unmapped_share = _share(of_pass)
        settled = [counts for _, counts in ordered[len(before_any_pass) :]] or before_any_pass
        table.unmapped_share = _share(settled[len(settled) // 2 :])


def _add_shards(record: Record, tables: dict[_Key, TableEvictions]) -> None:
    """One full shard loses ids, however much room the others have."""
    events = record.typed(Eviction)
    attempt = events[-1].attempt if events else 0
    latest: dict[_Key, dict[int, ShardEviction]] = collections.defaultdict(dict)
    for passed in record.typed(Eviction, attempt):
        for shard in passed.data.shards:
            latest[passed.data.method, shard.table] |= dict.fromkeys(passed.ranks, shard)
    samples: dict[tuple[_Key, int], list[list[int]]] = collections.defaultdict(list)
    for event in record.typed(Remapping, attempt):
        for seen, rank in itertools.product(event.data.tables, event.ranks):
            samples[(event.data.method, seen.table), rank].append([seen.unmapped, seen.ids])
    for key, held in latest.items():
        later = {rank: _settled(samples[key, rank]) for rank in held}
        ids = {rank: sum(count for _, count in counts) for rank, counts in later.items()}
        tables[key].shards = [
            ShardUse(
                rank=rank,
                rows=shard.rows,
                occupancy=(shard.used_rows or 0) / max(shard.rows, 1),
                ids_share=ids[rank] / max(sum(ids.values()), 1),
                unmapped_share=_share(later[rank]),
            )
            for rank, shard in sorted(held.items())
        ]


def _settled(samples: list[list[int]]) -> list[list[int]]:
    """The last third. Samples thin out, so that is nearly all of a long run."""
    return samples[2 * len(samples) // 3 :]


def _moment(item: EvictionPass) -> tuple[int, int, int]:
    return item.attempt, item.step or 0, item.iteration


def _share(samples: list[list[int]]) -> float | None:
    ids = sum(count for _, count in samples)
    return sum(unmapped for unmapped, _ in samples) / ids if ids else None


def _add_savings(
    record: Record, tables: dict[_Key, TableEvictions], buffers: dict[_Key, int]
) -> None:
    sourced = current_plan(record) if tables else None
    placed = {table.name: table for table in sourced.plan.tables} if sourced else {}
    for key, table in tables.items():
        shards = placed[table.name].shards if table.name in placed else []
        allocated, itep = total(shards, "allocated_bytes"), total(shards, "itep_bytes") or 0
        if allocated and table.logical_rows:
            # A row's bytes include its optimizer state.
            spared = (table.logical_rows - table.rows) * (allocated - itep) // table.rows
            table.saved_bytes = spared - (itep or buffers.get(key, 0))
