"""Puts one call through TorchRec's real planner."""

import logging
import warnings
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, NamedTuple

from msgspec.structs import replace

from distlog.analysis.plans import SourcedPlan, planned
from distlog.analysis.plans.ignored import own_enumerator
from distlog.analysis.training.ids import TableIds
from distlog.events.sharding import UVM_CACHING, PlannerCall
from distlog.store.layout import RunError

OnProgress = Callable[[float], None]


class Replayed(NamedTuple):
    wanted: PlannerCall
    sourced: SourcedPlan
    source: str  # the constraints, in Python
    replaced: list[str]
    load_factors: dict[str, float]  # of the tables that got a UVM cache


def replay(
    wanted: PlannerCall, on_progress: OnProgress, curves: Mapping[str, TableIds] | None = None
) -> Replayed:
    """Plans again. Given `curves`, the planner sizes those tables' caches by their miss rates."""
    logging.disable(logging.ERROR)  # the planner warns of how it is being constructed
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _replay(wanted, on_progress, curves or {})
    finally:
        logging.disable(logging.NOTSET)


def _replay(
    wanted: PlannerCall, on_progress: OnProgress, curves: Mapping[str, TableIds]
) -> Replayed:
    try:
        from distlog.replan import caches, constraints, model, planner
    except (ImportError, OSError) as error:
        raise RunError(f"replan needs TorchRec, which does not import here: {error}") from error
    from distlog.integrations.torchrec.search import Search

    replaced: list[str] = []
    try:
        rebuilt = constraints.build(wanted.constraints, replaced)
        source = constraints.source(rebuilt)
        caches.add_statistics(rebuilt, curves)
        root, sharders = model.build(wanted, replaced)
        made = planner.build(wanted, rebuilt, replaced)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        here = metadata.version("torchrec")
        raise RunError(f"TorchRec {here} does not accept the recorded inputs: {error}") from error
    if curves:
        made._proposers = [caches.proposer()]
    search, partition = Search(made), made._partitioner.partition
    made._stats = [search]

    def counted(*args: Any, **kwargs: Any) -> Any:
        search.partitioner_calls += 1
        expected = max(wanted.partitioner_calls, search.partitioner_calls + 20)
        on_progress(search.partitioner_calls / expected)
        return partition(*args, **kwargs)

    def noted(**given: Any) -> Any:
        search.options = _as_enumerated(enumerate_options(**given), wanted)
        return list(search.options)

    enumerate_options = made._enumerator.enumerate
    made._partitioner.partition, made._enumerator.enumerate = counted, noted
    failure = None
    try:
        made.plan(root, sharders)
    except Exception as error:  # recorded like any planner call's, and explained from there
        failure = error
    call = search.describe(root, sharders, failure)
    call = replace(call, reservation=wanted.reservation, tables=wanted.tables)
    cached = (option for option in search.chosen if option.compute_kernel == UVM_CACHING)
    load_factors = {o.name: o.cache_load_factor for o in cached if o.cache_load_factor}
    return Replayed(wanted, planned(call), source, replaced, load_factors)


def _as_enumerated(options: list[Any], call: PlannerCall) -> list[Any]:
    """Keeps to the types that a script's enumerator listed, unless constraints ask for others."""
    if not own_enumerator(call):
        return options
    listed = {(t.module, t.name, o.sharding_type) for t in call.candidates for o in t.options}
    served = {(o.path, o.name) for o in options if (o.path, o.name, o.sharding_type) in listed}
    return [
        option
        for option in options
        if (option.path, option.name) not in served
        or (option.path, option.name, option.sharding_type) in listed
    ]
