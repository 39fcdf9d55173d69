"""Puts changes of constraints through the real planner, one kind of change at a time."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from distlog.analysis.plans import Plan, SourcedPlan
from distlog.analysis.plans.balance import CLEARLY
from distlog.analysis.plans.diff import moves
from distlog.analysis.plans.shapes import Table, lookup_balance
from distlog.analysis.plans.splits import ColumnSplit, splits
from distlog.analysis.plans.step_cost import expected_cost
from distlog.analysis.record import Record
from distlog.analysis.training.ids import table_ids
from distlog.events.sharding import DATA_PARALLEL, UVM_CACHING, PlannerCall
from distlog.replan.fitting import Fit
from distlog.replan.predicting import add_lookups
from distlog.replan.replay import OnProgress, Replayed, replay

Edits = Mapping[str, Mapping[str, Any]]  # fields of constraints, by table
_LEAST_GAIN = 1.1  # a change of constraints must improve the balance by this factor
_LARGEST_SHARES = (1.0, 0.5, 0.25)  # of a rank's mean lookups, that a shard may keep
_LEAST_LOAD_FACTOR = 0.01  # the planner only enlarges a cache, so each starts small


class Trial(NamedTuple):
    replayed: Replayed
    evenly_spread: list[str]  # row-wise tables whose ids were not measured by row
    splits: tuple[ColumnSplit, ...] = ()

    @property
    def plan(self) -> Plan:
        return self.replayed.sourced.plan

    @property
    def balance(self) -> float:
        return float("inf") if self.plan.error else lookup_balance(self.plan) or 1

    def beats(self, other: "Trial") -> bool:
        """Tells whether the balance is clearly better and the peak of values read is no higher."""
        is_better = self.balance * _LEAST_GAIN <= other.balance and not self.plan.error
        return is_better and _most_values(self.plan) <= _most_values(other.plan)


class Trials:
    def __init__(self, record: Record, recorded: SourcedPlan, on_progress: OnProgress) -> None:
        self._recorded, self._on_progress = recorded, on_progress
        self._ids = {table.name: table for table in record.derived(table_ids) if table.lookups}
        self._made: dict[bytes, Trial] = {}
        self.fit = Fit()

    def attempt(self, call: PlannerCall, edits: Edits | None = None) -> Trial:
        call = edited(call, edits or {})
        key = msgspec.json.encode(call, order="sorted")
        if key not in self._made:
            replayed = replay(call, self._on_progress)
            replayed.sourced.plan.attempt = self._recorded.plan.attempt
            evenly_spread = add_lookups(replayed.sourced, self._recorded, self._ids)
            self._made[key] = Trial(replayed, evenly_spread)
        return self._made[key]

    def with_splits(
        self,
        start: Trial,
        may_cut: Callable[[Table], bool],
        override: bool,
        only_forbidden: bool = False,
    ) -> Trial:
        """Cuts ever more of the busiest tables by columns, until the ranks are level."""
        best, tried = start, list[Edits]()
        for share in _LARGEST_SHARES:
            if best.balance < CLEARLY or start.plan.error:
                break
            found = [s for s in splits(self._recorded, start.plan, share) if may_cut(s.table)]
            chosen = tuple(split for split in found if override or not split.forbidden_by)
            edits = {split.table.name: split.fields for split in chosen}
            is_wanted = any(split.forbidden_by for split in chosen) or not only_forbidden
            if edits and is_wanted and edits not in tried:
                tried.append(edits)
                trial = self.attempt(start.replayed.wanted, edits)._replace(splits=chosen)
                best = trial if trial.beats(best) else best
        return best

    def with_fitted_types(self, start: Trial) -> Trial:
        """Asks for the sharding types that the planner picks when it knows the true bandwidths.

        The job's planner has the script's own bandwidths, so only constraints can carry that over.
        """
        wanted, now = start.replayed.wanted, expected_cost(start.replayed.sourced, self._recorded)
        if not (self.fit.settings and now):
            return start
        fitted = self.attempt(self.fit.applied_to(wanted)).plan
        names = {table.name for table in fitted.tables}
        edits = {
            move.name: {"sharding_types": [move.after["sharding_type"]]}
            for move in moves(start.plan, fitted)
            if move.name in names  # a constraint cannot tell tables of one name apart
            and move.after
            and move.after["sharding_type"] != move.before.get("sharding_type")
        }
        if fitted.error or not edits or replicated(fitted) != replicated(start.plan):
            return start
        trial = self.attempt(wanted, edits)._replace(splits=start.splits)
        then = expected_cost(trial.replayed.sourced, self._recorded)
        is_faster = then and now.is_worth(now.step_ms - then.step_ms)
        return trial if is_faster and trial.balance <= start.balance else start

    def with_one_type_each(self, start: Trial) -> Trial:
        """Pins one type for each table, since ranks try a list of types in different orders."""
        wanted, of_script = start.replayed.wanted, self._recorded.constraints_of_script
        edits = {
            table.name: {"sharding_types": [table.sharding_type]}
            for table in start.plan.tables
            if len(types := wanted.constraints.get(table.name, {}).get("sharding_types", ())) > 1
            and types != of_script.get(table.name, {}).get("sharding_types")
        }
        return self.attempt(wanted, edits)._replace(splits=start.splits) if edits else start

    def with_sized_caches(self, start: Trial, override: bool) -> tuple[Trial, dict[str, float]]:
        """Sizes the caches with all else as it is, then plans as the job would with those sizes."""
        wanted, of_script = start.replayed.wanted, self._recorded.constraints_of_script
        curves = {
            table.name: self._ids[table.name]
            for table in start.plan.tables
            if table.compute_kernel == UVM_CACHING
            and table.name in self._ids
            and (override or not _cache(of_script.get(table.name, {})).get("load_factor"))
        }
        if not curves:
            return start, {}
        as_planned: dict[str, dict[str, Any]] = {
            t.name: {"sharding_types": [t.sharding_type], "compute_kernels": [t.compute_kernel]}
            for t in start.plan.tables
        }
        for name in curves:
            as_planned[name] |= _with_load_factor(wanted, name, _LEAST_LOAD_FACTOR)
        sizing = replay(edited(wanted, as_planned), self._on_progress, curves)
        if sizing.sourced.plan.error:
            return start, {}
        # A table that has lost its cache there fits whole.
        sizes = {name: _rounded_down(sizing.load_factors.get(name, 1)) for name in curves}
        edits = {name: _with_load_factor(wanted, name, size) for name, size in sizes.items()}
        trial = self.attempt(wanted, edits)._replace(splits=start.splits)
        if start.beats(trial) or replicated(trial.plan) != replicated(start.plan):
            return start, {}
        return trial, {n: size for n, size in sizes.items() if n in trial.replayed.load_factors}


def replicated(plan: Plan) -> set[str]:
    return {table.name for table in plan.tables if table.sharding_type == DATA_PARALLEL}


def replica_pins(free: Trial, replicas: set[str]) -> Edits:
    """Returns the constraints under which just `replicas` are data_parallel."""
    call = free.replayed.sourced.call
    pins = {}
    for table in call.candidates if call else []:
        types = {option.sharding_type for option in table.options}
        if DATA_PARALLEL in types and len(types) > 1:
            kept = [DATA_PARALLEL] if table.name in replicas else sorted(types - {DATA_PARALLEL})
            pins[table.name] = {"sharding_types": kept}
    return pins


def _cache(constraints: Mapping[str, Any]) -> dict[str, Any]:
    return constraints.get("cache_params") or {}


def _with_load_factor(call: PlannerCall, table: str, size: float) -> dict[str, Any]:
    return {"cache_params": _cache(call.constraints.get(table, {})) | {"load_factor": size}}


def _rounded_down(load_factor: float) -> float:
    return int(load_factor * 1e4 + 0.01) / 1e4


def edited(call: PlannerCall, edits: Edits) -> PlannerCall:
    constraints = copy.deepcopy(call.constraints)
    for table, fields in edits.items():
        constraints.setdefault(table, {}).update(fields)
    return replace(call, constraints=constraints)


def _most_values(plan: Plan) -> float:
    values = dict.fromkeys((rank.rank for rank in plan.ranks), 0.0)
    for table in plan.tables:
        for shard in table.shards:
            values[shard.rank] += (shard.lookups or 0) * table.dim
    return max(values.values()) if plan.tables else float("inf")
