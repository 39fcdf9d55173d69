"""Each table's ids over the run and over all ranks, from the ranks' profiles."""

import base64
import collections
import math

import msgspec
import numpy as np

from distlog.analysis.record import Record
from distlog.events.ids import IdProfile, ShardIds
from distlog.events.sharding import Sharding, TableConfig
from distlog.sketches import distinct

_HOT_IDS = 20
KEPT_SHARE = 0.99


class ShardLoad(msgspec.Struct, kw_only=True):
    row_offset: int
    ranks: list[int]
    share: float  # of the table's lookups
    distinct_ids: int


class TableIds(msgspec.Struct, kw_only=True):
    name: str
    module: str
    rows: int
    dim: int
    remapped_by: str | None  # then the ids are those before ITEP or ZCH
    batches: int
    lookups: int
    distinct_ids: int
    new_id_share: float  # of the lookups, those of an id that came only once
    rows_for_99_percent: int  # the fewest ids that have 99% of the lookups
    hot_ids: list[tuple[int, float]]  # each with its share of the lookups, the hottest first
    miss_rate: list[tuple[int, float]]  # rows of an LRU cache, and the share that it misses
    shards: list[ShardLoad]
    row_blocks: list[float]  # the share of the lookups in each equal part of the ids' range

    def miss_rate_at(self, rows: float) -> float:
        sizes, rates = zip(*self.miss_rate, strict=True)
        return float(np.interp(rows, [0, *sizes], [1, *rates]))


def table_ids(record: Record) -> list[TableIds]:
    """Returns the profiles of the last attempt that has any, the busiest table first."""
    events = record.typed(IdProfile)
    attempt = events[-1].attempt if events else 0
    configs = {
        (event.data.call, event.data.module, table.name): table
        for event in (record.typed(Sharding, attempt) if events else ())
        for table in event.data.tables
    }
    latest: dict[tuple[int, str, str], dict[int, ShardIds]] = collections.defaultdict(dict)
    batches: dict[tuple[int, str, str], int] = {}
    for event in sorted(record.typed(IdProfile, attempt), key=lambda event: event.data.batches):
        for shard in event.data.shards:
            key = (event.data.call, event.data.module, shard.table)
            latest[key] |= dict.fromkeys(event.ranks, shard)
            batches[key] = event.data.batches
    # After a reshard a table has a new profile, and the later one counts.
    tables = {
        key[1:]: _table(configs[key], batches[key], latest[key])
        for key in sorted(latest.keys() & configs.keys())
    }
    return sorted(tables.values(), key=lambda table: (-table.lookups, table.name))


def _table(config: TableConfig, batches: int, by_rank: dict[int, ShardIds]) -> TableIds:
    parts = list(by_rank.values())
    lookups = sum(part.lookups for part in parts)
    replicas: dict[int, dict[int, ShardIds]] = collections.defaultdict(dict)
    for rank, part in sorted(by_rank.items()):
        replicas[part.row_offset][rank] = part
    shards = [
        ShardLoad(
            row_offset=offset,
            ranks=list(holders),
            share=sum(part.lookups for part in holders.values()) / max(lookups, 1),
            distinct_ids=_union(list(holders.values())),
        )
        for offset, holders in sorted(replicas.items())
    ]
    ids = sum(shard.distinct_ids for shard in shards)
    hot: collections.Counter[int] = collections.Counter()
    for part in parts:
        hot.update(dict(part.hot_ids))
    blocks = np.sum([part.row_blocks for part in parts], axis=0)
    by_lookups = sorted(pair for part in parts for pair in part.by_lookups)
    # Replicas each count an id that they share, so theirs stand for fewer ids.
    overlap = sum(part.distinct_ids for part in parts) / max(ids, 1) or 1
    once = sum(map(_seen_once, replicas.values()))
    if not config.remapped_by and ids < config.rows * 1.05:  # more is the sketch's own error
        ids = min(ids, config.rows)
    return TableIds(
        name=config.name,
        module=config.module,
        rows=config.rows,
        dim=config.dim,
        remapped_by=config.remapped_by,
        batches=batches,
        lookups=lookups,
        distinct_ids=ids,
        new_id_share=min(once / max(lookups, 1), 1),
        rows_for_99_percent=max(
            math.ceil(ids - _coldest(by_lookups, lookups) / overlap), min(ids, 1)
        ),
        hot_ids=[(id_, round(n / lookups, 6)) for id_, n in hot.most_common(_HOT_IDS)],
        miss_rate=_miss_rate([part for part in parts if part.lookups], len(shards)),
        shards=shards,
        row_blocks=(blocks / blocks.sum()).round(6).tolist() if blocks.sum() else [],
    )


def _union(replicas: list[ShardIds]) -> int:
    if len(replicas) == 1 or not all(part.registers for part in replicas):
        return max(part.distinct_ids for part in replicas)
    registers = [np.frombuffer(base64.b64decode(part.registers), np.uint8) for part in replicas]
    return round(distinct.estimate(np.max(registers, axis=0)))


def _seen_once(replicas: dict[int, ShardIds]) -> float:
    """Replicas see each other's ids, so there it goes by the ids that only one of them has."""
    first, *others = replicas.values()
    if not (others and first.registers):
        return sum(ids for lookups, ids in first.by_lookups if lookups == 1)
    only_its = max(_union([first, *others]) - _union(others), 0)
    once = sum(ids for lookups, ids in first.by_lookups if lookups == 1)
    return min(only_its, once) * len(replicas)


def _coldest(by_lookups: list[tuple[float, float]], lookups: int) -> float:
    """How many of the coldest ids have, together, the lookups that need not be kept."""
    ids, left = 0.0, lookups * (1 - KEPT_SHARE)
    for each, count in by_lookups:
        taken = min(count, left / each)
        ids, left = ids + taken, left - taken * each
    return ids


def _miss_rate(parts: list[ShardIds], row_shards: int) -> list[tuple[int, float]]:
    """Each rank has a cache of its own, as with UVM. Row-wise shards share the rows equally."""
    if not parts:
        return []
    busiest = max(parts, key=lambda part: part.lookups)
    largest = max(parts, key=lambda part: part.distinct_ids)
    sizes = [rows for rows, _ in busiest.misses]
    sizes += [rows for rows, _ in largest.misses if rows > sizes[-1]]
    missed = np.zeros(len(sizes))
    for part in parts:
        curve = np.array([(0, part.lookups), *part.misses])
        missed += np.interp(sizes, curve[:, 0], curve[:, 1])
    rates = np.round(missed / sum(part.lookups for part in parts), 5).tolist()
    return [(rows * row_shards, rate) for rows, rate in zip(sizes, rates, strict=True)]
