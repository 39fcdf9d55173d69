"""Plans again, and compares the result with the recorded plan."""

import logging
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

from msgspec.structs import replace

from distlog.analysis.plans import Plan, SourcedPlan, planned
from distlog.analysis.plans.measured import set_lookups
from distlog.analysis.plans.shapes import rank_totals
from distlog.events.sharding import PlannerCall
from distlog.replan.request import Changes, wanted_call
from distlog.store.layout import RunError


class Replanned(NamedTuple):
    sourced: SourcedPlan
    reproduced: bool
    replaced: list[str]
    constraints: str  # Python source


def replan(
    recorded: SourcedPlan,
    changes: Changes,
    versions: dict[str, str],
    on_progress: Callable[[float], None],
) -> Replanned:
    wanted, replaced = wanted_call(recorded, changes), list[str]()
    if not wanted.tables:
        raise RunError("the record holds no table configs to plan with.")
    if not recorded.call:
        replaced.append("the hand-built plan, by TorchRec's planner with its defaults")
    logging.disable(logging.ERROR)  # the planner warns of how it is being constructed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call, source = _plan(wanted, replaced, on_progress)
    finally:
        logging.disable(logging.NOTSET)
    if versions.get("torchrec", here := metadata.version("torchrec")) != here:
        replaced.append(f"TorchRec {versions['torchrec']}, by {here}")
    sourced = planned(call, recorded.plan.attempt)
    _estimate_lookups(sourced, recorded.plan)
    same = bool(recorded.call and _placements(recorded.call) == _placements(call))
    return Replanned(sourced, same, list(dict.fromkeys(replaced)), source)


def _plan(
    wanted: PlannerCall, replaced: list[str], on_progress: Callable[[float], None]
) -> tuple[PlannerCall, str]:
    try:
        from distlog.replan import constraints, model, planner
    except (ImportError, OSError) as error:
        raise RunError(f"replan needs TorchRec, which does not import here: {error}") from error
    from distlog.integrations.torchrec.search import Search

    try:
        rebuilt = constraints.build(wanted.constraints, replaced)
        root, sharders = model.build(wanted, replaced)
        made = planner.build(wanted, rebuilt, replaced)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        here = metadata.version("torchrec")
        raise RunError(f"TorchRec {here} does not take the recorded inputs: {error}") from error
    search, partition = Search(made), made._partitioner.partition
    made._stats = [search]

    def counted(*args: Any, **kwargs: Any) -> Any:
        search.partitioner_calls += 1
        expected = max(wanted.partitioner_calls, search.partitioner_calls + 20)
        on_progress(search.partitioner_calls / expected)
        return partition(*args, **kwargs)

    made._partitioner.partition = counted
    failure = None
    try:
        made.plan(root, sharders)
    except Exception as error:  # recorded like any planner call's, and explained from there
        failure = error
    on_progress(1.0)
    call = search.describe(root, sharders, failure)
    call = replace(call, reservation=wanted.reservation, tables=wanted.tables)
    return call, constraints.source(rebuilt)


def _placements(call: PlannerCall) -> object:
    bare = {
        (p.module, p.name): replace(p, shards=[replace(run, estimate=None) for run in p.shards])
        for p in call.plan
    }
    return bare, call.error is None


def _estimate_lookups(sourced: SourcedPlan, recorded: Plan) -> None:
    """From the recorded job's measured ids a sample, at the new batch size."""
    plan = sourced.plan
    measured = {table.key: table.ids_per_sample for table in recorded.tables}
    changed = plan.batch_size != recorded.batch_size
    samples = (plan.batch_size if changed else recorded.measured_batch_size) or 0
    for table in plan.tables:
        if ids := measured.get(table.key) or measured.get(("", table.name)):
            table.ids_per_sample = ids
            sent = {feature: each * samples for feature, each in ids.items()}
            set_lookups(table, dict.fromkeys(range(plan.world_size), sent))
    plan.ranks = rank_totals(plan, sourced.call)
