"""Reads the plans that the planner made, and the plans that the ranks applied."""

import collections
import itertools
from collections.abc import Callable, Iterable

from distlog.analysis.plans import measured, proposals, replication, uvm_caches
from distlog.analysis.plans.shapes import (
    Key,
    Partitioner,
    Plan,
    Shard,
    SourcedPlan,
    Table,
    on_device,
    rank_totals,
)
from distlog.analysis.record import Record
from distlog.events.advice import GivenConstraints
from distlog.events.ranks import parse_ranks
from distlog.events.sharding import (
    Estimate,
    Placement,
    PlannerCall,
    Sharding,
    Shards,
    TableConfig,
    unpack,
)
from distlog.events.tables import Unsharded, UnshardedTable
from distlog.merge.rows import Typed


def all_plans(record: Record) -> list[SourcedPlan]:
    """Lists the plans, oldest first. A plan that was planned and then applied is listed once."""
    found: list[tuple[float, SourcedPlan]] = []
    for attempt in record.manifest.attempts:
        calls = record.typed(PlannerCall, attempt.number)
        used = []
        unsharded: list[UnshardedTable] = []
        for at, route, parts in _applications(record.typed(Sharding, attempt.number)):
            sourced = _applied(attempt.number, route, parts, [call.data for call in calls])
            measured.add(record, sourced)
            sourced.plan.replication = replication.of_plan(record, sourced)
            sourced.plan.caches = uvm_caches.of_plan(record, sourced)
            if route != "reshard":
                unsharded = _unsharded(record, sourced)
            used.append(sourced.call)
            found.append((at, sourced._replace(unsharded=unsharded)))
        for call in calls:
            # Ranks that each plan for themselves make the same plan, in different times.
            same = (call.data.plan, call.data.error)
            if not any(other and (other.plan, other.error) == same for other in used):
                used.append(call.data)
                found.append((call.time, planned(call.data, attempt.number)))
    found.sort(key=lambda pair: (pair[1].plan.attempt, pair[0]))
    return [sourced._replace(given=_given(record, sourced)) for _, sourced in found]


def _unsharded(record: Record, sourced: SourcedPlan) -> list[UnshardedTable]:
    """Returns the tables of the plan's model that it did not cover."""
    attempt, call = sourced.plan.attempt, sourced.applied[-1].call
    left = [event.data for event in record.typed(Unsharded, attempt) if event.data.call == call]
    return left[0].tables if left else []


def _given(record: Record, sourced: SourcedPlan) -> GivenConstraints | None:
    """Returns the last constraints that the planner's rank recorded before it planned."""
    calls = record.typed(PlannerCall, sourced.plan.attempt)
    if not (call := next((event for event in calls if event.data is sourced.call), None)):
        return None
    given = record.typed(GivenConstraints, call.attempt)
    earlier = [e.data for e in given if e.time <= call.time and set(e.ranks) & set(call.ranks)]
    return earlier[-1] if earlier else None


def current_plan(record: Record) -> SourcedPlan | None:
    """Returns the last plan that was applied, or else the last that was planned."""
    plans = record.derived(all_plans)
    applied = [sourced for sourced in plans if sourced.plan.applied_by]
    return next(reversed(applied or plans), None)


def plans_in_use(record: Record) -> list[SourcedPlan]:
    """Lists the plans of models that ran beside the current one (a teacher, say), then its plan."""
    if not (current := current_plan(record)):
        return []
    plans = [sourced for sourced in record.derived(all_plans) if sourced.plan.applied_by]
    return [
        sourced
        for sourced, following in itertools.pairwise(plans)
        if sourced.plan.attempt == current.plan.attempt
        and sourced.plan.measured_batch_size is not None
        and following.plan.applied_by != "reshard"
    ] + [current]


def planned(call: PlannerCall, attempt: int = 0) -> SourcedPlan:
    configs = {_key(table): table for table in call.tables}
    device = call.topology.compute_device if call.topology else "unknown"
    plan = Plan(
        attempt=attempt,
        applied_by=None,
        world_size=call.topology.world_size if call.topology else 1,
        device=device,
        error=f"{call.error.type}: {call.error.message}" if call.error else None,
        tables=[_table(placement, configs, None, device) for placement in call.plan],
    )
    return _finish(SourcedPlan(plan, call, configs, []))


def _applications(events: list[Typed[Sharding]]) -> list[tuple[float, str, list[Sharding]]]:
    """Groups modules into plans. Where ranks disagree, the lowest one speaks for its group."""
    calls: dict[int, dict[tuple[str, str], Typed[Sharding]]] = collections.defaultdict(dict)
    for event in sorted(events, key=lambda event: event.ranks[:1]):
        calls[event.data.call].setdefault((event.data.module, event.data.group), event)
    plans: list[tuple[float, str, list[Sharding]]] = []
    for _, modules in sorted(calls.items()):
        first, parts = next(iter(modules.values())), [event.data for event in modules.values()]
        route, new = first.data.route, {_key(p) for part in parts for p in part.plan}
        if plans and (route == "reshard" or route == plans[-1][1] == "shard"):
            kept = [part for part in plans[-1][2] if not new & {_key(p) for p in part.plan}]
            if route == "shard" and len(kept) == len(plans[-1][2]):
                plans.pop()  # one more module of the same model
            parts = kept + parts
        plans.append((first.time, route, parts))
    return plans


def _key(item: Placement | TableConfig) -> Key:
    return item.module, item.name


def _are_alike(first: Placement, second: Placement) -> bool:
    """Compares placements without their ranks, because DMPCollection renumbers them."""

    def same(describe: Callable[[Placement], object]) -> bool:
        return describe(first) == describe(second)

    def pieces(shards: Iterable[Shards]) -> object:
        return [(one.offsets, one.sizes, one.count, one.stride) for one in shards]

    # Most are packed alike too, and a row-wise table has a shard for each rank.
    return same(lambda p: (p.name, p.sharding_type, p.compute_kernel)) and (
        same(lambda p: pieces(p.shards)) or same(lambda p: pieces(unpack(p.shards)))
    )


def _applied(
    attempt: int, route: str, parts: list[Sharding], calls: list[PlannerCall]
) -> SourcedPlan:
    configs = {_key(table): table for part in parts for table in part.tables}
    placements = [(part, placement) for part in parts for placement in part.plan]
    call, sources = _planned_by(calls, [placement for _, placement in placements])
    device = call.topology.compute_device if call and call.topology else parts[0].device
    tables: dict[Key, Table] = {}
    groups = {part.group: parse_ranks(part.group) for part in parts}
    for part, placement in placements:
        table = _table(placement, configs, sources.get(_key(placement)), device)
        group = groups[part.group]
        if all(0 <= shard.rank < len(group) for shard in table.shards) and not part.global_ranks:
            for shard in table.shards:
                shard.rank = group[shard.rank]
        if _key(placement) in tables:  # another replica group
            tables[_key(placement)].shards += table.shards
        tables.setdefault(_key(placement), table)
    plan = Plan(
        attempt=attempt,
        applied_by=route,
        world_size=1 + max(group[-1] for group in groups.values()),
        device=parts[0].device,
        tables=list(tables.values()),
    )
    return _finish(SourcedPlan(plan, call, configs, parts))


def _planned_by(
    calls: list[PlannerCall], placements: list[Placement]
) -> tuple[PlannerCall | None, dict[Key, Placement]]:
    """Returns the planner call that made most of these placements, and its estimates for them."""
    best: tuple[tuple[int, int], PlannerCall | None, dict[Key, Placement]] = ((1, 0), None, {})
    for call in calls:
        # A name alone matches too, since shard() is not told the path of its module.
        theirs = {key: p for p in call.plan for key in (("", p.name), _key(p))}
        pairs = [(p, theirs[_key(p)]) for p in placements if _key(p) in theirs]
        pairs = [(mine, source) for mine, source in pairs if _are_alike(mine, source)]
        same_ranks = sum(mine.shards[0].rank == source.shards[0].rank for mine, source in pairs)
        if (len(pairs), same_ranks) >= best[0]:
            best = (len(pairs), same_ranks), call, {_key(mine): source for mine, source in pairs}
    return best[1:]


def _table(
    placement: Placement, configs: dict[Key, TableConfig], source: Placement | None, device: str
) -> Table:
    estimates = (run.estimate for run in (source or placement).shards for _ in range(run.count))
    pairs = zip(unpack(placement.shards), estimates, strict=True)
    shards = [_shard(piece, estimate, device) for piece, estimate in pairs]
    config = configs.get(_key(placement))
    return Table(
        name=placement.name,
        module=placement.module,
        sharding_type=placement.sharding_type,
        compute_kernel=placement.compute_kernel,
        rows=config.rows if config else max(s.offsets[0] + s.sizes[0] for s in shards),
        dim=config.dim if config else max(s.offsets[1] + s.sizes[1] for s in shards),
        dtype=config.dtype if config else "unknown",
        features=config.features if config else [],
        shards=shards,
    )


def _shard(piece: Shards, estimate: Estimate | None, device: str) -> Shard:
    shard = Shard(rank=piece.rank, offsets=piece.offsets, sizes=piece.sizes)
    if estimate:
        shard.estimated_bytes = estimate.storage.total
        shard.estimated_device_bytes = on_device(estimate.storage, device)
        shard.estimated_ms, shard.estimated_terms_ms = estimate.total_ms, estimate.terms_ms
    return shard


def _finish(sourced: SourcedPlan) -> SourcedPlan:
    plan, call = sourced.plan, sourced.call
    if call:
        plan.batch_size = call.batch_size
        # A script's own enumerator need not take these from the planner's constraints.
        assumed = {(one.module, one.name): one.ids_per_sample for one in call.candidates}
        for table in plan.tables:
            factors = call.constraints.get(table.name, {}).get("pooling_factors", [1.0])
            table.assumed_ids_per_sample = assumed.get(table.key) or sum(factors)
        plan.proposers = proposals.of_call(call)
        plan.estimators = [estimator.name for estimator in call.estimators]
        if used := call.partitioner:
            calls = call.partitioner_calls
            plan.partitioner = Partitioner(name=used.name, settings=used.settings, calls=calls)
    if not sourced.applied:  # or else `measured.add` does this, with what it has measured
        plan.ranks = rank_totals(plan, call)
    return sourced
