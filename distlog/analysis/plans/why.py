"""Tells from the record why a table was placed as it was."""

import difflib
from collections.abc import Iterator
from typing import Any

import msgspec

from distlog.analysis.plans import ignored
from distlog.analysis.plans.labels import is_called
from distlog.analysis.plans.shapes import Key, Plan, SourcedPlan, Table
from distlog.analysis.plans.whole_model import unsharded_text
from distlog.analysis.wording import size
from distlog.events.sharding import Candidates, PlannerCall, TableConfig
from distlog.events.tables import UnshardedTable
from distlog.store.layout import RunError

DEFAULT_BATCH_SIZE, DEFAULT_HBM_BYTES, DEFAULT_DDR_BYTES = 512, 32 << 30, 128 << 30
_OPT_IN_KERNELS = ("key_value", "virtual_table")
_KEEPS_REPLICAS = "DISTLOG_CONSTRAINTS adds these types, so no table moves to or from data_parallel"


class TableOption(msgspec.Struct, kw_only=True):
    sharding_type: str
    compute_kernel: str
    chosen: bool
    shards: int
    estimated_bytes: int
    estimated_hbm_bytes: int
    largest_shard_bytes: int
    estimated_ms: float  # summed over the shards
    slowest_shard_ms: float


class Why(msgspec.Struct, kw_only=True):
    table: str
    module: str
    options: list[TableOption]
    constraints: dict[str, Any]
    removed: list[str]
    defaults: list[str]


def candidates_by_key(call: PlannerCall) -> dict[Key, Candidates]:
    """Keys each table with its module and without, since shard() is not told a module's path."""
    return {(module, c.name): c for c in call.candidates for module in ("", c.module)}


def explain(sourced: SourcedPlan, name: str) -> list[Why]:
    """`name` may begin with its module's path, or the end of that.

    Several modules may have a table of one name.
    """
    call = sourced.call
    known = list(sourced.configs)
    keys = [key for key in known if is_called(key, name)]
    left = [_of_unsharded(t) for t in sourced.unsharded if is_called((t.module, t.name), name)]
    if left and not keys:
        return left
    if not keys:
        names = [table for _, table in known] + [table.name for table in sourced.unsharded]
        near = difflib.get_close_matches(name, names, n=1)
        hint = f"; did you mean {near[0]}?" if near else "."
        raise RunError(f"the plan has no table {name}{hint}")
    candidates = candidates_by_key(call) if call else {}
    if not call or not all(key in candidates for key in keys):
        raise RunError(
            f"no recorded planner placed {name}: it may have been built by hand or loaded."
        )
    placed = {table.key: table for table in sourced.plan.tables}
    answers = [of_table(call, candidates[k], sourced.configs[k], placed.get(k)) for k in keys]
    asked = ignored.asked_for(sourced)
    for answer in answers:
        if answer.constraints != asked.get(answer.table, {}):
            answer.removed.append(_KEEPS_REPLICAS)
    return answers + left


def _of_unsharded(table: UnshardedTable) -> Why:
    reason = [unsharded_text([table])]
    return Why(
        table=table.name,
        module=table.module,
        options=[],
        constraints={},
        removed=reason,
        defaults=[],
    )


def of_table(
    call: PlannerCall, table: Candidates, config: TableConfig, placed: Table | None
) -> Why:
    chosen = placed and (placed.sharding_type, placed.compute_kernel)
    options = [
        TableOption(
            sharding_type=option.sharding_type,
            compute_kernel=option.compute_kernel,
            chosen=(option.sharding_type, option.compute_kernel) == chosen,
            shards=option.shard_count,
            estimated_bytes=option.storage.total,
            estimated_hbm_bytes=option.storage.hbm_bytes,
            largest_shard_bytes=option.largest_shard.total,
            estimated_ms=option.total_ms,
            slowest_shard_ms=option.slowest_shard_ms,
        )
        for option in table.options
    ]
    return Why(
        table=table.name,
        module=table.module,
        options=sorted(options, key=lambda option: (option.estimated_ms, not option.chosen)),
        constraints=call.constraints.get(table.name, {}),
        removed=list(_removed(call, table, placed)),
        defaults=_defaults(call, config),
    )


def _offered(table: Candidates, constraints: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the sharding types, and the kernels of the allowed types, that need no opting in."""
    types = [kind for kind in table.offered if kind != "grid_shard"]
    allowed = constraints.get("sharding_types") or types
    kernels = {kernel for kind in allowed for kernel in table.offered.get(kind, ())}
    return types, sorted(k for k in kernels if not k.endswith(_OPT_IN_KERNELS))


def _removed(call: PlannerCall, table: Candidates, placed: Table | None) -> Iterator[str]:
    """Goes by the options that there were, and so credits no constraint that had no effect."""
    constraints = call.constraints.get(table.name, {})
    unmet = list(ignored.of_table(constraints, placed)) if placed else []
    yield from (one.text for one in unmet)
    kept = {name for o in table.options for name in (o.sharding_type, o.compute_kernel)}
    fields = ("sharding_types", "compute_kernels")
    for field, offered in zip(fields, _offered(table, constraints), strict=True):
        missing = [name for name in offered if name not in kept]
        allowed = constraints.get(field) or []
        is_obeyed = allowed and all(one.field != field for one in unmet)
        gone = [name for name in missing if is_obeyed and name not in allowed]
        if gone:
            yield f"{field}={allowed} removed {', '.join(gone)}"
        left_out = [name for name in missing if name not in gone]
        enumerator = ignored.own_enumerator(call)
        if field == "sharding_types" and enumerator and table.options and left_out:
            yield f"the enumerator {enumerator} left out {', '.join(left_out)}"


def has_no_option(call: PlannerCall, table: Candidates) -> bool:
    constraints = call.constraints.get(table.name, {})
    types = constraints.get("sharding_types") or table.offered
    kernels = {kernel for kind in types for kernel in table.offered.get(kind, ())}
    return not kernels & set(constraints.get("compute_kernels") or kernels)


def _defaults(call: PlannerCall, config: TableConfig) -> list[str]:
    """Lists the inputs that have TorchRec's default value, even if the script spelt it out."""
    constraints, found = call.constraints.get(config.name, {}), []
    if "pooling_factors" not in constraints:
        features = len(config.features)
        shared = f" for all {features} features together" if features > 1 else ""
        found.append(f"1 id a sample{shared}")
    if call.batch_size == DEFAULT_BATCH_SIZE and "batch_sizes" not in constraints:
        found.append(f"batch size {DEFAULT_BATCH_SIZE}")
    if config.optimizer is None:
        found.append("no optimizer state")
    if topology := call.topology:
        if topology.capacity[0].hbm_bytes == DEFAULT_HBM_BYTES:
            found.append("32 GiB of HBM a rank")
        if topology.capacity[0].ddr_bytes == DEFAULT_DDR_BYTES:
            found.append("128 GiB of host memory a rank")
    return found


def capacity_text(plan: Plan) -> str:
    """Says where the capacity comes from, since the planner never looks at the machine."""
    rank = next((rank for rank in plan.ranks if rank.capacity_bytes), None)
    if not rank:
        return ""
    on_cpu = plan.device == "cpu"
    is_default = rank.capacity_bytes == (DEFAULT_DDR_BYTES if on_cpu else DEFAULT_HBM_BYTES)
    told = f"Topology's {'ddr_cap' if on_cpu else 'hbm_cap'}"
    text = (
        f"The capacity is the planner's figure: {told}{', at its default' if is_default else ''}."
    )
    if real := rank.device_memory_bytes:
        text += (
            f" The host has {size(real)} for all its ranks."
            if on_cpu
            else f" The GPU has {size(real)}."
        )
    return text
