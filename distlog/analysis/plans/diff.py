"""Compares two plans: their inputs, then their placements, then the effect on each rank."""

from typing import Any

import msgspec

from distlog.analysis.plans.gain import Gain, gain
from distlog.analysis.plans.ignored import asked_for
from distlog.analysis.plans.labels import labels
from distlog.analysis.plans.shapes import Amounts, Plan, SourcedPlan, Table
from distlog.analysis.wording import size
from distlog.events.sharding import DATA_PARALLEL, Component

# What a comparison shows of each rank, and its field. Sizes are those on the device.
ESTIMATED_SIZE, ALLOCATED = "estimated_device_bytes", "allocated_device_bytes"
ESTIMATED_TIME, LOOKUPS, LOOKUP_TIME = "estimated_ms", "lookups", "lookup_ms"


class Change(msgspec.Struct):
    name: str
    before: Any
    after: Any

    def texts(self) -> tuple[str, str]:
        return self._text(self.before), self._text(self.after)

    def _text(self, value: Any) -> str:
        if isinstance(value, dict) and {"rows", "dim"} <= value.keys():
            return f"{value['rows']:,} x {value['dim']}"
        if type(value) is int:
            return size(value) if self.name.endswith("_bytes") else f"{value:,}"
        return "(none)" if value is None else str(value)


class Move(Change):
    """Going to or from data-parallel changes the table's optimizer state keys in checkpoints."""

    changes_optimizer_keys: bool = False


class RankChange(msgspec.Struct):
    rank: int
    before: dict[str, Any]
    after: dict[str, Any]


class Diff(msgspec.Struct):
    inputs: list[Change]
    tables: list[Move]
    ranks: list[RankChange]
    gain: Gain | None


def diff(a: SourcedPlan, b: SourcedPlan, versions: tuple[dict[str, str], dict[str, str]]) -> Diff:
    inputs = changes("", _inputs(a, b, versions[0]), _inputs(b, a, versions[1]))
    return Diff(inputs, moves(a.plan, b.plan), rank_changes(a.plan, b.plan), gain(a, b))


def changes(prefix: str, before: Any, after: Any) -> list[Change]:
    if before == after:
        return []
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [Change(prefix, before, after)]
    return [
        change
        for key in before | after
        for change in changes(f"{prefix}.{key}".lstrip("."), before.get(key), after.get(key))
    ]


def _named(items: Any) -> dict[str, Any]:
    label = labels((item.module, item.name) for item in items)
    return {label[item.module, item.name]: item for item in items}


def _component(mine: Component | None, theirs: Component | None) -> Any:
    """Two classes have different settings anyway, which is one change, not several."""
    if mine and theirs and mine.name == theirs.name:
        return mine.settings
    return mine and f"{mine.name}({', '.join(f'{k}={v}' for k, v in mine.settings.items())})"


def _components(mine: list[Component], theirs: list[Component]) -> Any:
    if [item.name for item in mine] != [item.name for item in theirs]:
        return [item.name for item in mine]
    repeated = len({item.name for item in mine}) < len(mine)
    return {f"{c.name}[{i}]" if repeated else c.name: c.settings for i, c in enumerate(mine)}


def _inputs(sourced: SourcedPlan, other: SourcedPlan, versions: dict[str, str]) -> dict[str, Any]:
    tables = {
        name: {
            k: v for k, v in msgspec.structs.asdict(config).items() if k not in ("name", "sharder")
        }
        for name, config in _named(list(sourced.configs.values())).items()
    }
    call, theirs = sourced.call, other.call
    if not (call and theirs):
        planner = call.planner if call else "none (built by hand)"
        shape = {"world_size": sourced.plan.world_size, "compute_device": sourced.plan.device}
        return {"tables": tables, "planner": planner, "topology": shape, "versions": versions}
    topology: dict[str, Any] = msgspec.to_builtins(call.topology) or {}
    topology |= topology.pop("settings", {})
    topology.pop("capacity", None)
    if call.topology:
        for tier in ("hbm_bytes", "ddr_bytes", "ssd_bytes"):
            sizes = [getattr(rank, tier) for rank in call.topology.capacity]
            topology[tier] = sizes[0] if len(set(sizes)) == 1 else sizes
    policies = [c.reservation.policy if c.reservation else None for c in (call, theirs)]
    dense = [c.reservation.dense if c.reservation else None for c in (call, theirs)]
    return {
        "tables": tables,
        "constraints": {name: {} for name in theirs.constraints} | asked_for(sourced),
        "topology": topology,
        "batch_size": call.batch_size,
        "dense_bytes": dense[0].total if dense[0] and dense[1] else None,
        "reservation": _component(*policies),
        "partitioner": _component(call.partitioner, theirs.partitioner),
        "perf_model": _component(call.perf_model, theirs.perf_model),
        "proposers": _components(call.proposers, theirs.proposers),
        "estimators": _components(call.estimators, theirs.estimators),
        "sharders": _components(call.sharders, theirs.sharders),
        "versions": versions,
    }


def _placement(table: Table | None) -> dict[str, Any]:
    if not table:
        return {}
    return {
        "sharding_type": table.sharding_type,
        "compute_kernel": table.compute_kernel,
        "ranks": [shard.rank for shard in table.shards],
    }


def _same_place(a: Table, b: Table) -> bool:
    """One column-wise shard is a table-wise one, and TorchRec picks among such names at random."""
    old, new = _placement(a), _placement(b)
    if len(a.shards) == len(b.shards) == 1 and DATA_PARALLEL not in (
        a.sharding_type,
        b.sharding_type,
    ):
        del old["sharding_type"], new["sharding_type"]
    resized = (a.rows, a.dim) != (b.rows, b.dim)
    same_cuts = [s.offsets for s in a.shards] == [s.offsets for s in b.shards]
    return old == new and (resized or same_cuts)


def moves(a: Plan, b: Plan) -> list[Move]:
    before, after, found = _named(a.tables), _named(b.tables), []
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if not (old and new and _same_place(old, new)):
            replicated = [table.sharding_type == DATA_PARALLEL for table in (old, new) if table]
            found.append(Move(name, _placement(old), _placement(new), len(set(replicated)) == 2))

    def weight(move: Move) -> tuple[bool, bool, int]:
        table = after.get(move.name) or before[move.name]
        reshaped = move.before.get("sharding_type") != move.after.get("sharding_type")
        return move.changes_optimizer_keys, reshaped, table.rows * table.dim

    return sorted(found, key=weight, reverse=True)


def rank_changes(a: Plan, b: Plan) -> list[RankChange]:
    fields = ("shards", *Amounts.__struct_fields__)
    before, after = (
        {rank.rank: {field: getattr(rank, field) for field in fields} for rank in plan.ranks}
        for plan in (a, b)
    )
    return [RankChange(r, before.get(r, {}), after.get(r, {})) for r in sorted(before | after)]
