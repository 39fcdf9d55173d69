"""Counts what a shard reads and sends in a step. Times are apportioned by these counts."""

from typing import NamedTuple

from distlog.analysis.plans.replication import copies
from distlog.analysis.plans.shapes import Plan, Shard, SourcedPlan, Table
from distlog.events.sharding import DATA_PARALLEL

# Sorting an id and finding its row cost about as much as reading so many of the row's values. So
# half of a table's columns cost more than half of its time.
_VALUES_AN_ID_COSTS = 64


class Load(NamedTuple):
    ids: float
    columns: int
    outputs: float  # rows of the result: one for each bag, or in a sequence table for each id

    @property
    def work(self) -> float:
        return self.ids * (self.columns + _VALUES_AN_ID_COSTS) + self.outputs * self.columns


def samples_a_rank(plan: Plan) -> float:
    return plan.measured_batch_size or plan.batch_size or 0


def load_of(sourced: SourcedPlan, table: Table, shard: Shard) -> Load:
    plan, config, columns = sourced.plan, sourced.configs.get(table.key), shard.sizes[1]
    ids = (shard.lookups or 0) * table.dim / max(columns, 1)
    if config and config.pooling is None:
        return Load(ids, columns, ids)
    senders = 1 if table.sharding_type == DATA_PARALLEL else plan.world_size / copies(table)
    bags = sum((table.batch_sizes or {}).values()) or samples_a_rank(plan) * len(table.features)
    return Load(ids, columns, bags * senders)


class Exchanged(NamedTuple):
    """Counts what all ranks put through all-to-alls in a step."""

    ids: float
    values: float
    calls: int  # in each direction: a module makes one for each of its sharding types


def exchanged(sourced: SourcedPlan) -> Exchanged:
    tables = [table for table in sourced.plan.tables if table.sharding_type != DATA_PARALLEL]
    loads = [load_of(sourced, table, shard) for table in tables for shard in table.shards]
    return Exchanged(
        sum(load.ids for load in loads),
        sum(load.outputs * load.columns for load in loads),
        len({(table.module, table.sharding_type) for table in tables}),
    )
