"""Puts what the running job measured beside a plan's estimates."""

import statistics
from collections.abc import Mapping
from typing import TypeVar

from distlog.analysis.plans import times, traffic
from distlog.analysis.plans.shapes import Plan, SourcedPlan, Table, rank_totals
from distlog.analysis.record import Record
from distlog.analysis.timing import step_phases, stretches
from distlog.analysis.training.steps import last_step
from distlog.events.measured import Allocation, Inputs, LearningRates, Served
from distlog.events.ranks import parse_ranks
from distlog.events.sharding import Sharding
from distlog.merge.rows import Typed

M = TypeVar("M", Allocation, Inputs, LearningRates, Served)
B = TypeVar("B", Inputs, Served)


def add(record: Record, sourced: SourcedPlan) -> None:
    plan = sourced.plan
    by_key = {table.key: table for table in plan.tables}
    memory: dict[int, int | None] = {}
    batch_sizes: list[int] = []
    for part in {(part.call, part.module): part for part in sourced.applied}.values():
        tables = {p.name: by_key[part.module, p.name] for p in part.plan}
        allocations = _of(record.typed(Allocation, plan.attempt), part)
        memory |= {rank: e.data.device_memory_bytes for e in allocations for rank in e.ranks}
        _add_allocations(plan, tables, allocations)
        for changed in _of(record.typed(LearningRates, plan.attempt), part):
            for name in changed.data.rates.keys() & tables.keys():
                tables[name].learning_rate = changed.data.rates[name]
        inputs = _in_training(_of(record.typed(Inputs, plan.attempt), part))
        batch_sizes += [event.data.samples for event in inputs]
        served = _served(record, plan.attempt, part)
        groups = {
            p.group for p in sourced.applied if (p.call, p.module) == (part.call, part.module)
        }
        senders = len({rank for group in groups for rank in parse_ranks(group)})
        traffic.add(tables.values(), inputs, served, last_step(record, plan.attempt), senders)
    plan.measured_batch_size = statistics.median(batch_sizes) if batch_sizes else None
    terms_ms = times.add(record, sourced)
    plan.ranks = rank_totals(plan, sourced.call)
    medians = stretches.step_quantiles(record, plan.attempt, 0.5)
    phases_ms = step_phases.by_rank(record, plan.attempt)
    for rank in plan.ranks:
        rank.device_memory_bytes = memory.get(rank.rank)
        rank.measured_terms_ms = terms_ms.get(rank.rank, {})
        if rank.rank in phases_ms:
            rank.phases_ms = phases_ms[rank.rank]
        if rank.rank in medians:
            [rank.step_ms] = medians[rank.rank]


def _of(events: list[Typed[M]], part: Sharding) -> list[Typed[M]]:
    return [e for e in events if (e.data.call, e.data.module) == (part.call, part.module)]


def _served(record: Record, attempt: int, part: Sharding) -> traffic.ByRank:
    """Returns the mean ids that reached each rank's row-wise shards."""
    found: dict[int, Mapping[str, float]] = {}
    for number, _, events in record.by_rank(Served):
        if number == attempt and (sampled := _in_training(_of(events, part))):
            features = {feature for event in sampled for feature in event.data.ids}
            found |= traffic.means(sampled, last_step(record, attempt), features)
    return found


def _in_training(events: list[Typed[B]]) -> list[Typed[B]]:
    """Evaluation has batches of another size, and counts only where the module never trained."""
    return [event for event in events if not event.data.evaluating] or events


def _add_allocations(plan: Plan, tables: dict[str, Table], events: list[Typed[Allocation]]) -> None:
    found = {
        (held.table, rank, *held.offsets): held
        for event in events
        for held in event.data.shards
        for rank in event.ranks
    }
    for table in tables.values():
        for shard in table.shards:
            if held := found.get((table.name, shard.rank, *shard.offsets)):
                shard.optimizer_bytes, shard.itep_bytes = held.optimizer_bytes, held.itep_bytes
                always_on_device = held.itep_bytes + held.cache_bytes
                shard.allocated_bytes = held.weight_bytes + held.optimizer_bytes + always_on_device
                on_host = plan.device != "cpu" and "uvm" in table.compute_kernel
                shard.allocated_device_bytes = (
                    always_on_device if on_host else shard.allocated_bytes
                )
                table.optimizer, table.learning_rate = held.optimizer, held.learning_rate
