"""Plans again, and looks for constraints that do better. The real planner judges every one."""

import copy
import math
from importlib import metadata
from typing import Any

import msgspec
from msgspec.structs import replace

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.resuming import Checkpoints, checkpoints
from distlog.analysis.plans.shapes import Table, lookup_balance
from distlog.analysis.plans.step_cost import doubt, step_cost
from distlog.analysis.plans.why import candidates_by_key
from distlog.analysis.record import Record
from distlog.events.sharding import PlannerCall
from distlog.replan import fitting
from distlog.replan.fitting import Fit
from distlog.replan.replay import OnProgress
from distlog.replan.request import Changes, wanted_call
from distlog.replan.trials import Edits, Trial, Trials, edited, replica_pins, replicated
from distlog.store.layout import RunError

_WORSE = 1.03  # a new plan whose balance is worse by this factor gives way to the recorded one


class Replanned(msgspec.Struct, kw_only=True):
    best: Trial
    balance_before: float | None = None  # without the advice, on the machine that was asked for
    # All that a file must bring about. It is None where the recorded constraints stay.
    constraints: dict[str, dict[str, Any]] | None = None
    sets_replicas: bool = False  # the script's own plan might replicate other tables
    sized_caches: dict[str, float] = {}
    worse: float | None = None  # the balance of a plan that was dropped for the recorded one
    overriding: Trial | None = None  # better, but the script's own constraints rule it out
    replicating: Trial | None = None  # better, but it moves tables to or from data_parallel
    fresh: Trial | None = None  # better, but the run's checkpoints would not load
    checkpoints: Checkpoints | None = None
    fit: Fit = msgspec.field(default_factory=Fit)
    fitted: Trial | None = None  # the best constraints, in a planner that has the fit
    reproduced: bool = False
    replaced: list[str] = []

    def obstacles(self, trial: Trial) -> list[str]:
        return self.checkpoints.obstacles(trial.plan) if self.checkpoints else []


def replan(
    record: Record, recorded: SourcedPlan, changes: Changes, on_progress: OnProgress
) -> Replanned:
    wanted = wanted_call(recorded, changes)
    if not wanted.tables:
        raise RunError("the record holds no table configs to plan with.")
    trials = Trials(record, recorded, on_progress)
    # Tables of another size belong to another job, which has its own checkpoints.
    saved = checkpoints(record, recorded) if changes.keeps_tables else None
    if changes.observed:
        trials.fit = _fit(record, trials, recorded, changes)
    if not changes.observed:
        result = Replanned(best=trials.attempt(wanted))
    elif saved and not changes.fresh:
        result = _search(trials, recorded, changes, saved)
        fresh = _search(trials, recorded, changes, None).best
        if fresh.beats(result.best) and saved.obstacles(fresh.plan):
            result.fresh = fresh
    else:
        result = _search(trials, recorded, changes, None)
    if trials.fit != Fit():
        result.fit = trials.fit
        result.fitted = trials.attempt(trials.fit.applied_to(result.best.replayed.wanted))
        if result.best.plan is not recorded.plan:
            trials.fit.rescale(result.best.replayed.sourced)
    on_progress(1.0)
    result.checkpoints, result.replaced = saved, _replaced(record, recorded, result.best)
    if recorded.call and (call := result.best.replayed.sourced.call):
        result.reproduced = _placements(recorded.call) == _placements(call)
    return result


def _fit(record: Record, trials: Trials, recorded: SourcedPlan, changes: Changes) -> Fit:
    """Bandwidths hold for the same kind of device, and the reservation for the same batches."""
    fit = Fit()
    if changes.device not in (None, recorded.plan.device):
        return fit
    if step_cost(recorded.plan) and not doubt(recorded.plan):
        as_run = wanted_call(recorded, Changes(observed=True, is_for_a_file=changes.is_for_a_file))
        # A table that moved to or from data_parallel would get a kernel that was not timed.
        pins = replica_pins(trials.attempt(as_run), replicated(recorded.plan))
        observed = trials.attempt(as_run, pins)
        fit = fitting.bandwidths(observed.replayed.sourced, recorded)
    if changes.batch_size or changes.scale_width != 1:
        return fit
    wanted, is_same_gpu = wanted_call(recorded, changes), not changes.memory_bytes
    return fitting.with_reservation(fit, record, recorded, wanted, is_same_gpu)


def _search(
    trials: Trials, recorded: SourcedPlan, changes: Changes, saved: Checkpoints | None
) -> Replanned:
    """Looks for the best constraints under which the checkpoints in `saved` load."""
    before = (lookup_balance(recorded.plan) or 1) if changes.keeps_job else None
    can_stay = changes.keeps_job and recorded.call
    if saved and saved.is_per_rank and can_stay:
        return _as_recorded(trials, recorded)
    wanted = wanted_call(recorded, changes)
    if saved:
        wanted = edited(wanted, _keeping_cuts(wanted, saved))
    replicas = replicated(recorded.plan) if changes.keeps_job or saved else None
    if changes.is_for_a_file and not changes.keeps_job:
        unaided = trials.attempt(_of_script(recorded, changes))
        if not unaided.plan.error:
            before = unaided.balance
            replicas = replicated(unaided.plan) if replicas is None else replicas
    free = trials.attempt(wanted)
    pins = {} if replicas is None else replica_pins(free, replicas)
    result = _improved(trials, trials.attempt(wanted, pins), changes, saved)
    best, result.balance_before = result.best, before
    if can_stay and (before or 1) * _WORSE < best.balance < math.inf:
        result = replace(_as_recorded(trials, recorded), worse=best.balance)
    elif can_stay and result.obstacles(best):
        result = _as_recorded(trials, recorded)
    else:
        was_set = bool(recorded.given and recorded.given.file.sets_replicas)
        result.sets_replicas = was_set if changes.keeps_job else bool(saved)
        result.constraints = _without(best, {} if result.sets_replicas else pins, wanted)
    if not saved and replicas not in (None, replicated(free.plan)) and free.beats(result.best):
        result.replicating = free
    return result


def _improved(
    trials: Trials, start: Trial, changes: Changes, saved: Checkpoints | None
) -> Replanned:
    uncuttable = {table.name for table in saved.uncuttable()} if saved else set()

    def may_cut(table: Table) -> bool:
        return table.name not in uncuttable

    best = trials.with_fitted_types(trials.with_splits(start, may_cut, changes.override))
    sized: dict[str, float] = {}
    if changes.scale_rows == 1:  # miss rates hold for the rows that they were measured on
        best, sized = trials.with_sized_caches(best, changes.override)
    if not changes.is_for_a_file:  # under which all ranks try a list of types in the same order
        best = trials.with_one_type_each(best)
    result = Replanned(best=best, sized_caches=sized, checkpoints=saved)
    if not changes.override:
        overriding = trials.with_splits(start, may_cut, override=True, only_forbidden=True)
        if overriding.splits and overriding.beats(best) and not result.obstacles(overriding):
            result.overriding = overriding
    return result


def _as_recorded(trials: Trials, recorded: SourcedPlan) -> Replanned:
    """The same constraints give the job its recorded plan, even where the replay differs."""
    assert recorded.call
    best = trials.attempt(recorded.call)
    if not (call := best.replayed.sourced.call) or _placements(call) != _placements(recorded.call):
        best = Trial(best.replayed._replace(sourced=recorded), [])
    return Replanned(best=best, balance_before=lookup_balance(recorded.plan) or 1)


def _of_script(recorded: SourcedPlan, changes: Changes) -> PlannerCall:
    """Returns the call that the script would make by itself on the other machine."""
    assert recorded.call
    call = replace(recorded.call, constraints=recorded.constraints_of_script)
    return wanted_call(recorded._replace(call=call), changes._replace(observed=False))


def _keeping_cuts(wanted: PlannerCall, saved: Checkpoints) -> Edits:
    offers = candidates_by_key(wanted)
    edits = {}
    for table in saved.uncuttable():
        types = list(offers[table.key].offered) if table.key in offers else None
        if fields := saved.keeping_cuts(table, wanted.constraints.get(table.name, {}), types):
            edits[table.name] = fields
    return edits


def _without(best: Trial, pins: Edits, unpinned: PlannerCall) -> dict[str, dict[str, Any]]:
    """Takes back the pins of replicas, since a job that is given a file sets them by itself."""
    constraints = copy.deepcopy(best.replayed.wanted.constraints)
    for name, pin in pins.items():
        if constraints[name]["sharding_types"] == pin["sharding_types"]:
            earlier = unpinned.constraints.get(name, {}).get("sharding_types")
            constraints[name]["sharding_types"] = earlier
    return constraints


def _replaced(record: Record, recorded: SourcedPlan, best: Trial) -> list[str]:
    replaced = list(best.replayed.replaced)
    if not recorded.call:
        replaced.insert(0, "the hand-built plan with TorchRec's default planner")
    here = metadata.version("torchrec")
    if (then := record.manifest.versions.get("torchrec", here)) != here:
        replaced.append(f"TorchRec {then} with {here}")
    return list(dict.fromkeys(replaced))


def _placements(call: PlannerCall) -> object:
    bare = {
        (p.module, p.name): replace(p, shards=[replace(run, estimate=None) for run in p.shards])
        for p in call.plan
    }
    return bare, call.error is None
