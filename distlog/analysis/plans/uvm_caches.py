"""Puts the miss rates that FBGEMM counted in its UVM caches beside the predicted ones."""

import collections

from distlog.analysis.plans.shapes import Cache, Key, Plan, SourcedPlan, Table
from distlog.analysis.record import Record
from distlog.analysis.training.ids import TableIds, table_ids
from distlog.analysis.wording import listing
from distlog.events.ranks import name_ranks
from distlog.events.tables import UvmCache

_SHOWN_CACHES = 6
_SOURCES = {"ids": "from the profiled ids", "load_factor": "if ids were uniform"}


def of_plan(record: Record, sourced: SourcedPlan) -> list[Cache]:
    """Lists the caches, the one that misses most first."""
    calls = {(part.call, part.module) for part in sourced.applied}
    latest: dict[tuple[Key, ...], dict[int, UvmCache]] = collections.defaultdict(dict)
    for attempt, ranks, events in record.by_rank(UvmCache):
        for cache in (event.data for event in events if attempt == sourced.plan.attempt):
            if (cache.call, cache.module) in calls:
                keys = tuple((cache.module, name) for name in cache.tables)
                latest[keys] |= dict.fromkeys(ranks, cache)
    if not latest:
        return []
    tables = {table.key: table for table in sourced.plan.tables}
    profiles = {(ids.module, ids.name): ids for ids in record.derived(table_ids) if ids.miss_rate}
    caches = [
        _cache([tables[k] for k in keys], held, tables, profiles) for keys, held in latest.items()
    ]
    return sorted(caches, key=lambda cache: -(cache.miss_rate or 0))


def _cache(
    cached: list[Table],
    by_rank: dict[int, UvmCache],
    tables: dict[Key, Table],
    profiles: dict[Key, TableIds],
) -> Cache:
    rows = sum(cache.table_rows for cache in by_rank.values())
    load_factor = min(sum(cache.cache_rows for cache in by_rank.values()) / max(rows, 1), 1)
    lookups = sum(_cached_lookups(cache, rank, tables) for rank, cache in by_rank.items())
    misses = sum(cache.misses or 0 for cache in by_rank.values())
    predicted, source = 1 - load_factor, "load_factor"  # as the planner assumes by default
    known = [profiles[table.key] for table in cached if table.key in profiles]
    if len(known) == len(cached) and (profiled := sum(ids.lookups for ids in known)):
        missed = sum(ids.lookups * ids.miss_rate_at(ids.rows * load_factor) for ids in known)
        predicted, source = missed / profiled, "ids"
    return Cache(
        tables=[table.name for table in cached],
        ranks=sorted(by_rank),
        load_factor=load_factor,
        miss_rate=min(misses / lookups, 1) if lookups else None,
        predicted_miss_rate=predicted,
        predicted_from=source,
    )


def _cached_lookups(cache: UvmCache, rank: int, tables: dict[Key, Table]) -> float:
    """FBGEMM also counts the lookups of the kernel's other tables, which cannot miss."""

    def ids(names: list[str]) -> float:
        held = (tables[cache.module, name] for name in names)
        shards = ((table, shard) for table in held for shard in table.shards if shard.rank == rank)
        return sum((shard.lookups or 0) * table.dim / shard.sizes[1] for table, shard in shards)

    if not cache.uncached_tables:
        return cache.lookups or 0
    cached = ids(cache.tables)
    return (cache.lookups or 0) * cached / (cached + ids(cache.uncached_tables) or 1)


def described(plan: Plan) -> list[tuple[str, str]]:
    """Returns labelled lines for the terminal and the report."""
    lines = [_text(cache) for cache in plan.caches[:_SHOWN_CACHES]]
    if rest := plan.caches[_SHOWN_CACHES:]:
        lines.append(f"and {len(rest):,} more, which `distlog plan --json` lists")
    if any(cache.miss_rate is None for cache in plan.caches):
        lines.append(
            "FBGEMM counts an LRU cache's misses if fused_params has gather_uvm_cache_stats"
        )
    return [("" if place else "UVM caches", line) for place, line in enumerate(lines)]


def _text(cache: Cache) -> str:
    measured = "not counted" if cache.miss_rate is None else f"{cache.miss_rate:.1%}"
    return (
        f"{listing(cache.tables)} on {name_ranks(cache.ranks)}, {cache.load_factor:.0%} of the"
        f" rows: miss rate {measured}, predicted {cache.predicted_miss_rate:.1%}"
        f" {_SOURCES[cache.predicted_from]}"
    )
