"""Changes a recorded planner call into the one that the user asks for. It needs no torch."""

import copy
import math
from typing import Any, NamedTuple

from msgspec.structs import replace

from distlog.analysis.findings.memory.memory_estimates import OPTIMIZER_CLASSES
from distlog.analysis.plans import SourcedPlan, ignored
from distlog.analysis.plans.ignored import COLUMNS_STEP
from distlog.analysis.plans.shapes import Table, of_rank
from distlog.analysis.plans.shortfall import reserved_bytes, reserved_share
from distlog.analysis.plans.why import DEFAULT_BATCH_SIZE, DEFAULT_DDR_BYTES, DEFAULT_HBM_BYTES
from distlog.events.sharding import (
    Component,
    PlannerCall,
    Reservation,
    Storage,
    TableConfig,
    Topology,
)
from distlog.store.layout import RunError

_USUAL_GPUS_A_HOST = 8
_MOST_VALUES = 1 << 56  # in one table; torch cannot count the bytes of many more
_MOST_COLUMNS = 1 << 16  # the planner makes a shard of every 128, for each option
_SAME_ESTIMATE = 0.05  # an estimate that is off by less than this share needs no constraint


class Changes(NamedTuple):
    observed: bool = False
    world_size: int | None = None
    local_world_size: int | None = None
    memory_bytes: int | None = None
    device: str | None = None
    batch_size: int | None = None
    override: bool = False  # the script's own constraints may be changed
    is_for_a_file: bool = False
    fresh: bool = False  # the run's checkpoints need not load
    scale_rows: float = 1
    scale_width: float = 1

    @property
    def keeps_tables(self) -> bool:
        return self.scale_rows == self.scale_width == 1

    @property
    def keeps_job(self) -> bool:
        """Tells whether the plan is for the recorded tables on the recorded machine."""
        machine = (self.world_size, self.local_world_size, self.memory_bytes, self.device)
        return self.keeps_tables and not any(machine)


def _recorded_call(sourced: SourcedPlan) -> PlannerCall:
    """Returns the recorded call. A hand-built plan gets the call that TorchRec's defaults make."""
    if sourced.call and sourced.call.topology:
        return sourced.call
    plan, on_gpu = sourced.plan, sourced.plan.device != "cpu"
    memory = next((rank.device_memory_bytes for rank in plan.ranks), None) or DEFAULT_HBM_BYTES
    capacity = Storage(hbm_bytes=memory if on_gpu else 0, ddr_bytes=DEFAULT_DDR_BYTES)
    policy = Component(name="a reservation", module="", settings={"percentage": 0.15})
    return PlannerCall(
        planner="EmbeddingShardingPlanner",
        duration_ms=0,
        topology=Topology(
            world_size=plan.world_size,
            local_world_size=_ranks_a_host(plan.world_size, plan.world_size, plan.device),
            compute_device="cuda" if on_gpu else "cpu",
            capacity=[capacity],
        ),
        batch_size=round(plan.measured_batch_size or DEFAULT_BATCH_SIZE),
        reservation=Reservation(policy=policy),
        tables=list(sourced.configs.values()),
    )


def wanted_call(sourced: SourcedPlan, changes: Changes) -> PlannerCall:
    before = _recorded_call(sourced)
    call = copy.deepcopy(before)
    if changes.observed:
        _observe(call, sourced)
        if not changes.is_for_a_file:  # which cannot tell the planner of an optimizer
            _observe_optimizers(call, sourced)
    if not changes.keeps_tables:
        call.tables = [_scaled(table, changes) for table in call.tables]
    if changes.batch_size:
        scale, call.batch_size = changes.batch_size / (call.batch_size or 1), changes.batch_size
        for fields in call.constraints.values():
            if sizes := fields.get("batch_sizes"):
                fields["batch_sizes"] = [max(round(size * scale), 1) for size in sizes]
    call.topology = _topology(before, changes)
    if call.topology.compute_device != (before.topology and before.topology.compute_device):
        call.candidates = []  # the other device has other options
    if call.reservation:
        call.reservation = _reservation(before, call)
    return call


def _observe(call: PlannerCall, sourced: SourcedPlan) -> None:
    plan = sourced.plan
    if plan.measured_batch_size is None:
        raise RunError("this run measured no batches, so --observed has nothing to use.")
    call.batch_size = round(plan.measured_batch_size)
    call.constraints = copy.deepcopy(sourced.constraints_of_script)  # earlier advice is made anew
    # Tables of one name share their constraints, so the busiest of them sets these.
    busiest_last = sorted(plan.tables, key=lambda table: table.lookups * table.dim)
    unheeded = {one.table for one in ignored.of_plan(sourced) if one.field == "pooling_factors"}
    measured = {table.name: table for table in busiest_last if table.name not in unheeded}
    for config in call.tables:
        table = measured.get(config.name)
        given = call.constraints.get(config.name, {})
        if table and (fields := _corrections(table, given, call.batch_size)):
            call.constraints[config.name] = given | fields
    names = {config.name for config in call.tables}
    call.constraints = {name: fields for name, fields in call.constraints.items() if name in names}


def _corrections(table: Table, given: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """Returns the estimates that differ from those in the constraints `given`."""
    if not table.ids_per_sample:
        return {}
    usual: list[float] = [batch_size] * len(table.features)
    measured = {"batch_sizes": usual} | table.measured_constraints
    assumed: dict[str, Any] = {"pooling_factors": [1.0], "batch_sizes": usual} | given
    fields = {name: now for name, now in measured.items() if not _are_alike(now, assumed[name])}
    if len(given.get("num_poolings", usual)) != len(usual):  # it needs one entry for each factor
        fields["num_poolings"] = given["num_poolings"][:1] * len(usual)
    return fields


def _are_alike(measured: list[float], assumed: list[float]) -> bool:
    return len(measured) == len(assumed) and all(
        math.isclose(one, other, rel_tol=_SAME_ESTIMATE)
        for one, other in zip(measured, assumed, strict=True)
    )


def _scaled(table: TableConfig, changes: Changes) -> TableConfig:
    rows, columns = table.rows * changes.scale_rows, table.dim * changes.scale_width
    if columns > max(_MOST_COLUMNS, table.dim):
        raise RunError(f"--scale-width would give {table.name} over {_MOST_COLUMNS:,} columns.")
    if rows * max(columns, COLUMNS_STEP) > _MOST_VALUES:
        raise RunError(f"--scale-rows would give {table.name} more rows than any machine holds.")
    dim = table.dim
    if changes.scale_width != 1:
        dim = max(round(columns / COLUMNS_STEP), 1) * COLUMNS_STEP
    return replace(table, rows=max(round(rows), 1), dim=dim)


def _observe_optimizers(call: PlannerCall, sourced: SourcedPlan) -> None:
    used = {table.name: table.optimizer for table in sourced.plan.tables}
    for config in call.tables:
        if not config.optimizer and used.get(config.name) not in (None, "exact_sgd", "none"):
            known = OPTIMIZER_CLASSES.get(used[config.name] or "", "Adagrad")
            config.optimizer = known.rpartition(".")[2]


def _ranks_a_host(world_size: int, most: int, device: str) -> int:
    most = most if device == "cpu" else min(most, _USUAL_GPUS_A_HOST)
    return max(size for size in range(1, most + 1) if world_size % size == 0)


def _topology(before: PlannerCall, changes: Changes) -> Topology:
    old = before.topology
    assert old
    world, device = changes.world_size or old.world_size, changes.device or old.compute_device
    local = old.local_world_size
    if (world, device) != (old.world_size, old.compute_device):
        local = _ranks_a_host(world, world if local == old.world_size else local, device)
    if changes.local_world_size and world % (local := changes.local_world_size):
        raise RunError(f"--local-world-size {local} does not divide the world size, {world}.")
    capacity = old.capacity if world == old.world_size else old.capacity[:1]
    if device == "cpu":
        capacity = [
            replace(rank, hbm_bytes=0, ddr_bytes=changes.memory_bytes or rank.ddr_bytes)
            for rank in capacity
        ]
    else:
        capacity = [
            replace(rank, hbm_bytes=changes.memory_bytes or rank.hbm_bytes or DEFAULT_HBM_BYTES)
            for rank in capacity
        ]
    return replace(
        old, world_size=world, local_world_size=local, compute_device=device, capacity=capacity
    )


def _input_ids(call: PlannerCall) -> float:
    total = 0.0
    for table in call.tables:
        fields = call.constraints.get(table.name, {})
        factors = fields.get("pooling_factors", [1.0])
        sizes = fields.get("batch_sizes") or [call.batch_size or 1] * len(factors)
        total += sum(factor * size for factor, size in zip(factors, sizes, strict=False))
    return total


def _reservation(before: PlannerCall, call: PlannerCall) -> Reservation:
    """Replays the recorded bytes: they depend on the dense part, which is not recorded."""
    old = before.reservation
    assert old and before.topology and call.topology
    tiers = [
        "ddr_bytes" if t.compute_device == "cpu" else "hbm_bytes"
        for t in (before.topology, call.topology)
    ]
    inputs = old.inputs.total if old.inputs else 0
    new_inputs = round(inputs * _input_ids(call) / (_input_ids(before) or 1))
    ranks = max(len(call.topology.capacity), len(old.available))
    available = []
    for rank in range(ranks if ranks in (1, call.topology.world_size) else 1):
        taken = {tier: reserved_bytes(before, tier, rank) for tier in Storage.__struct_fields__}
        taken[tiers[0]], taken[tiers[1]] = taken[tiers[1]], taken[tiers[0]]
        if old.dense:  # only a policy that reserves for the dense part also does for inputs
            taken[tiers[1]] += new_inputs - inputs
        capacity = of_rank(call.topology.capacity, rank)
        left = {
            tier: int((1 - reserved_share(before, tier)) * getattr(capacity, tier)) - fixed
            for tier, fixed in taken.items()
        }
        available.append(Storage(**left))
    return Reservation(
        policy=old.policy,
        available=available,
        dense=old.dense and Storage(**{tiers[1]: old.dense.total}),
        inputs=old.inputs and Storage(**{tiers[1]: new_inputs}),
    )
