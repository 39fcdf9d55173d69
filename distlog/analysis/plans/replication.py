"""Reads a plan's replica groups under 2D sharding, and what keeping them equal costs."""

import statistics
from typing import TypeVar

from msgspec.structs import replace

from distlog.analysis.plans.shapes import Plan, RankTotal, Replication, Shard, SourcedPlan, Table
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing, number, size
from distlog.events.ranks import format_ranks, parse_ranks
from distlog.events.tables import Sync, TwoDimensions

R = TypeVar("R", Shard, RankTotal)


def of_plan(record: Record, sourced: SourcedPlan) -> Replication | None:
    parts = [part for part in sourced.applied if part.global_ranks]
    if not parts:
        return None
    groups = sorted(map(parse_ranks, {part.group for part in parts}))
    found, attempt, call = Replication(groups=groups), sourced.plan.attempt, parts[0].call
    described = [e.data for e in record.typed(TwoDimensions, attempt) if e.data.call == call]
    if not described:
        return found
    found.settings, found.syncs = described[0].settings, 0
    rows = record.rows_of(Sync.kind)
    # A rank's sampled calls are few, and DuckDB has not folded them, since their times differ.
    query = f"""SELECT max(syncs), arg_max(batches, syncs), median(duration_ms), max(synced_bytes)
        FROM (SELECT (data->>'syncs')::BIGINT AS syncs, (data->>'batches')::BIGINT AS batches,
            (data->>'duration_ms')::DOUBLE AS duration_ms,
            (data->>'synced_bytes')::BIGINT AS synced_bytes, (data->>'call')::BIGINT AS call
            FROM {rows.source} WHERE kind = '{Sync.kind}' AND attempt = {attempt})
        WHERE call = {call}"""
    [(syncs, batches, found.sync_ms, found.sync_bytes)] = rows.fetch(query)
    if syncs:
        found.syncs, found.batches_per_sync = syncs, round(batches / syncs, 2) or None
    return found


def copies(table: Table) -> int:
    """Returns how often the ranks hold the table: once, or once in each replica group."""
    values = sum(shard.sizes[0] * shard.sizes[1] for shard in table.shards)
    return max(round(values / max(table.rows * table.dim, 1)), 1)


def first_group(plan: Plan) -> Plan:
    """Returns the first replica group, with its ranks numbered from 0, as it was planned."""
    groups = plan.replication.groups if plan.replication else []
    # The groups overlap where each module has its own, and then no one group has all tables.
    if len(groups) < 2 or sum(map(len, groups)) != plan.world_size:
        return plan
    local = {rank: place for place, rank in enumerate(groups[0])}

    def renumbered(items: list[R]) -> list[R]:
        return [replace(item, rank=local[item.rank]) for item in items if item.rank in local]

    tables = [replace(table, shards=renumbered(table.shards)) for table in plan.tables]
    return replace(plan, world_size=len(local), tables=tables, ranks=renumbered(plan.ranks))


def described(plan: Plan) -> list[tuple[str, str]]:
    """Returns labelled lines for the terminal and the report."""
    if not (found := plan.replication):
        return []
    groups = listing((f"[{format_ranks(group)}]" for group in found.groups), most=6)
    settings = ", ".join(f"{name}={value}" for name, value in found.settings.items())
    return [
        (
            "replicas",
            f"{count(len(found.groups), 'group')} of ranks, each with the same plan: {groups}",
        ),
        ("2D settings", settings),
        ("sync", _sync_text(plan, found)),
    ]


def _sync_text(plan: Plan, found: Replication) -> str:
    if found.syncs is None:
        return ""
    if not found.syncs:
        is_needless = found.settings.get("sharding_strategy") == "fully_sharded"
        return "never called" + (", which fully sharded tables do not need" if is_needless else "")
    told = [count(found.syncs, "call")]
    if every := found.batches_per_sync:
        told.append("once a batch" if every == 1 else f"once in {number(every)} batches")
    if found.sync_bytes:
        told.append(f"up to {size(found.sync_bytes)} a rank")
    if found.sync_ms is not None:
        told.append(f"{number(found.sync_ms)} ms each, including the wait for the other replicas")
    steps_ms = [rank.step_ms for rank in plan.ranks if rank.step_ms]
    beside = f"; a step takes {number(statistics.median(steps_ms))} ms" if steps_ms else ""
    return ", ".join(told) + beside
