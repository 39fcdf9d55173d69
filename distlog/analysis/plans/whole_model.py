"""Adds the tables that TorchRec did not shard to a plan, for those who show it.

The plan itself lacks them, since no planner can place them and no advice can move them.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from distlog.analysis.plans import replication, uvm_caches
from distlog.analysis.plans.shapes import Plan, Shard, SourcedPlan, Table
from distlog.analysis.wording import listing, number
from distlog.events.ranks import parse_ranks
from distlog.events.tables import UnshardedTable

UNSHARDED = "unsharded"
_SPLIT_BY_TORCH = "split_by_torch"  # as FSDP does with every weight of the dense part


def with_unsharded(sourced: SourcedPlan) -> Plan:
    plan = sourced.plan
    if not sourced.unsharded:
        return plan
    holders = {rank for part in sourced.applied for rank in parse_ranks(part.group)}
    whole = [table.weight_bytes for table in sourced.unsharded if table.weight_bytes is not None]
    ranks = [replace(rank) for rank in plan.ranks]
    for rank in ranks:
        if rank.rank in holders:
            rank.shards += len(sourced.unsharded)
            if rank.allocated_bytes is not None:
                rank.allocated_bytes += sum(whole)
                rank.allocated_device_bytes = (rank.allocated_device_bytes or 0) + sum(whole)
    tables = [_table(table, sorted(holders)) for table in sourced.unsharded]
    return replace(plan, tables=plan.tables + tables, ranks=ranks)


def _table(table: UnshardedTable, ranks: list[int]) -> Table:
    shard = Shard(rank=0, offsets=[0, 0], sizes=[table.rows, table.dim])
    shard.allocated_bytes = shard.allocated_device_bytes = table.weight_bytes
    return Table(
        name=table.name,
        module=table.module,
        sharding_type=_SPLIT_BY_TORCH if table.weight_bytes is None else UNSHARDED,
        compute_kernel="dense",
        rows=table.rows,
        dim=table.dim,
        dtype=table.dtype,
        features=table.features,
        shards=[replace(shard, rank=rank) for rank in ranks],
    )


def described(sourced: SourcedPlan) -> list[tuple[str, str]]:
    """Returns labelled lines on all that the planner does not know of."""
    return [
        ("unsharded", unsharded_text(sourced.unsharded)),
        *replication.described(sourced.plan),
        *uvm_caches.described(sourced.plan),
        ("variable batch", _variable_text(sourced.plan)),
    ]


def _variable_text(plan: Plan) -> str:
    bags = {f: size for table in plan.tables for f, size in (table.batch_sizes or {}).items()}
    told = listing(f"{number(size)} for {feature}" for feature, size in bags.items())
    return (
        (f"bags in a batch: {told}. For these features, ids are counted for each bag")
        if bags
        else ""
    )


def unsharded_text(tables: Sequence[UnshardedTable]) -> str:
    """Says why these tables are not in the plan, and what became of them."""
    if not tables:
        return ""
    whole = [table.name for table in tables if table.weight_bytes is not None]
    split = [table.name for table in tables if table.weight_bytes is None]
    fates = {"whole on every rank": whole, "split by torch with the dense part": split}
    told = [
        f"{listing(names)} {'are' if names[1:] else 'is'} {fate}"
        for fate, names in fates.items()
        if names
    ]
    types = listing(dict.fromkeys(table.module_type for table in tables))
    return f"{', and '.join(told)}, since no sharder or plan covers the {types}"
