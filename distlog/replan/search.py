"""Plans again, and looks for constraints that do better. The real planner judges every one."""

import copy
import math
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple

from msgspec.structs import replace

from distlog.analysis.plans import Plan, SourcedPlan
from distlog.analysis.plans.balance import CLEARLY
from distlog.analysis.plans.shapes import lookup_balance
from distlog.analysis.plans.splits import ColumnSplit, splits
from distlog.analysis.record import Record
from distlog.analysis.training.ids import table_ids
from distlog.events.sharding import DATA_PARALLEL, UVM_CACHING, PlannerCall
from distlog.replan.predicting import add_lookups
from distlog.replan.replay import OnProgress, Replayed, replay
from distlog.replan.request import Changes, wanted_call
from distlog.store.layout import RunError

_Edits = Mapping[str, Mapping[str, Any]]  # fields of constraints, by table
_LEAST_GAIN = 1.1  # a change of constraints must improve the balance by this factor
_WORSE = 1.03  # a new plan whose balance is worse by this factor gives way to the recorded one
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


class Replanned(NamedTuple):
    best: Trial
    reproduced: bool
    replaced: list[str]
    sized_caches: dict[str, float]
    worse: float | None  # the balance of a plan that was dropped for the recorded one
    overriding: Trial | None  # better, but the script's own constraints rule it out
    replicating: Trial | None  # better, but it moves tables to or from data_parallel


def replan(
    record: Record, recorded: SourcedPlan, changes: Changes, on_progress: OnProgress
) -> Replanned:
    wanted = wanted_call(recorded, changes)
    if not wanted.tables:
        raise RunError("the record holds no table configs to plan with.")
    search = _Search(record, recorded, on_progress)
    best, overriding, replicating = search.attempt(wanted), None, None
    sized: dict[str, float] = {}
    worse = None
    if changes.observed:
        if changes.keeps_machine:
            best, replicating = search.with_same_replicas(best)
        unsplit, best = best, search.with_splits(best, changes.override)
        if not changes.override:
            overriding = search.with_splits(unsplit, override=True, only_forbidden=True)
        best, sized = search.with_sized_caches(best, changes.override)
        best = search.with_one_type_each(best)
        before = lookup_balance(recorded.plan) or 1
        if changes.keeps_machine and recorded.call and before * _WORSE < best.balance < math.inf:
            worse, best, sized = best.balance, search.attempt(recorded.call), {}
    on_progress(1.0)
    replaced = list(best.replayed.replaced)
    if not recorded.call:
        replaced.insert(0, "the hand-built plan, by TorchRec's planner with its defaults")
    here = metadata.version("torchrec")
    if (then := record.manifest.versions.get("torchrec", here)) != here:
        replaced.append(f"TorchRec {then}, by {here}")
    call = best.replayed.sourced.call
    return Replanned(
        best,
        bool(recorded.call and call and _placements(recorded.call) == _placements(call)),
        list(dict.fromkeys(replaced)),
        sized,
        worse,
        overriding if overriding and overriding.beats(best) else None,
        replicating if replicating and replicating.beats(best) else None,
    )


class _Search:
    def __init__(self, record: Record, recorded: SourcedPlan, on_progress: OnProgress) -> None:
        self._recorded, self._on_progress = recorded, on_progress
        self._ids = {table.name: table for table in record.derived(table_ids) if table.lookups}

    def attempt(self, call: PlannerCall, edits: _Edits | None = None) -> Trial:
        replayed = replay(_edited(call, edits or {}), self._on_progress)
        replayed.sourced.plan.attempt = self._recorded.plan.attempt
        return Trial(replayed, add_lookups(replayed.sourced, self._recorded.plan, self._ids))

    def with_same_replicas(self, free: Trial) -> tuple[Trial, Trial | None]:
        """Keeps the same tables data_parallel. Also returns `free`, if `free` changed them."""
        before = replicated(self._recorded.plan)
        call = free.replayed.sourced.call
        candidates = call.candidates if call else []
        edits = {}
        for table in candidates:
            types = {option.sharding_type for option in table.options}
            if DATA_PARALLEL in types and len(types) > 1:
                kept = [DATA_PARALLEL] if table.name in before else sorted(types - {DATA_PARALLEL})
                edits[table.name] = {"sharding_types": kept}
        pinned = self.attempt(free.replayed.wanted, edits) if edits else free
        return pinned, free if replicated(free.plan) != before else None

    def with_splits(self, start: Trial, override: bool, only_forbidden: bool = False) -> Trial:
        """Cuts ever more of the busiest tables by columns, until the ranks are level."""
        best, tried = start, list[_Edits]()
        for share in _LARGEST_SHARES:
            if best.balance < CLEARLY or start.plan.error:
                break
            found = splits(self._recorded, start.plan, share)
            chosen = tuple(split for split in found if override or not split.forbidden_by)
            edits = {split.table.name: split.fields for split in chosen}
            is_wanted = any(split.forbidden_by for split in chosen) or not only_forbidden
            if edits and is_wanted and edits not in tried:
                tried.append(edits)
                trial = self.attempt(start.replayed.wanted, edits)._replace(splits=chosen)
                best = trial if trial.beats(best) else best
        return best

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
        sizing = replay(_edited(wanted, as_planned), self._on_progress, curves)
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


def _cache(constraints: Mapping[str, Any]) -> dict[str, Any]:
    return constraints.get("cache_params") or {}


def _with_load_factor(call: PlannerCall, table: str, size: float) -> dict[str, Any]:
    return {"cache_params": _cache(call.constraints.get(table, {})) | {"load_factor": size}}


def _rounded_down(load_factor: float) -> float:
    return int(load_factor * 1e4 + 0.01) / 1e4


def _edited(call: PlannerCall, edits: _Edits) -> PlannerCall:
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


def _placements(call: PlannerCall) -> object:
    bare = {
        (p.module, p.name): replace(p, shards=[replace(run, estimate=None) for run in p.shards])
        for p in call.plan
    }
    return bare, call.error is None
