"""Records each planner call: its inputs, its search, and the plan or the error."""

import collections
import threading
import time
from typing import Any

from distlog.events.sharding import Candidates, PlannerCall, PlannerFailure, Reservation, Storage
from distlog.integrations.torchrec import describe, estimates
from distlog.recording.guard import guarded
from distlog.recording.patching import arguments_of, when_imported, wrap_family
from distlog.recording.recorder import active


def install() -> None:
    when_imported("torchrec.distributed.planner.planners", _attach)


class _Search:
    """What one `plan()` call reveals as it runs. It stands in the planner's list of Stats."""

    def __init__(self, planner: Any) -> None:
        self.planner = planner
        self.started = time.perf_counter()
        self.partitioner_calls = 0
        self.available: list[Storage] = []
        self.chosen: list[Any] = []

    def log(self, *args: Any, best_plan: Any = (), **kwargs: Any) -> None:
        self.chosen = list(best_plan)


class _Running(threading.local):
    search: _Search | None = None
    partitioning = False


_running = _Running()


def _attach(planners: Any) -> None:
    from torchrec.distributed.planner.types import Partitioner, StorageReservation
    from torchrec.distributed.types import ShardingPlanner

    wrap_family(ShardingPlanner, "plan", _wrap_plan)
    wrap_family(Partitioner, "partition", _wrap_partition)
    wrap_family(StorageReservation, "reserve", _wrap_reserve)


def _wrap_plan(original: Any) -> Any:
    def plan(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _running.search
        if outer and outer.planner is self:  # a subclass calling its base
            return original(self, *args, **kwargs)
        search = _running.search = _Search(self)
        stats = vars(self).get("_stats")
        if stats is not None:
            self._stats = [search, *stats]
        error = None
        try:
            return original(self, *args, **kwargs)
        except Exception as raised:
            error = raised
            raise
        finally:
            _running.search = outer
            if stats is not None:
                self._stats = stats
            _record(search, arguments_of(original, (self, *args), kwargs), error)
            del error

    return plan


def _wrap_partition(original: Any) -> Any:
    def partition(self: Any, *args: Any, **kwargs: Any) -> Any:
        # MemoryBalanced runs a Greedy inside, and a subclass may call its base.
        if _running.partitioning or not _running.search:
            return original(self, *args, **kwargs)
        _running.search.partitioner_calls += 1
        _running.partitioning = True
        try:
            return original(self, *args, **kwargs)
        finally:
            _running.partitioning = False

    return partition


def _wrap_reserve(original: Any) -> Any:
    def reserve(*args: Any, **kwargs: Any) -> Any:
        left = original(*args, **kwargs)
        if _running.search:
            _running.search.available = guarded(estimates.per_rank)(left) or []
        return left

    return reserve


@guarded
def _record(search: _Search, arguments: dict[str, Any], error: Exception | None) -> None:
    duration_ms = round((time.perf_counter() - search.started) * 1000, 3)
    held = vars(search.planner)
    call = PlannerCall(planner=type(search.planner).__name__, duration_ms=duration_ms)
    if error:
        reason = describe.value(getattr(error, "error_type", None))
        call.error = PlannerFailure(type=type(error).__name__, message=str(error), reason=reason)
    else:
        call.plan = [estimates.placement(option) for option in search.chosen]
    call.partitioner_calls = search.partitioner_calls
    # Each part by itself: a planner of the user's own may lack or reshape any of them.
    _add_inputs(call, held)
    _add_reservation(call, held.get("_storage_reservation"), search.available)
    _add_tables(call, arguments.get("module"), arguments.get("sharders") or [])
    _add_options(call, held.get("_enumerator"), arguments.get("module"))
    active().emit(call)


@guarded
def _add_inputs(call: PlannerCall, held: dict[str, Any]) -> None:
    for name in ("partitioner", "enumerator", "perf_model"):
        if f"_{name}" in held:
            setattr(call, name, describe.component(held[f"_{name}"]))
    call.proposers = [describe.component(proposer) for proposer in held.get("_proposers", ())]
    estimators = getattr(held.get("_enumerator"), "_estimators", ())
    call.estimators = [describe.component(estimator) for estimator in estimators]
    call.callbacks = [getattr(c, "__name__", type(c).__name__) for c in held.get("_callbacks", ())]
    call.batch_size = held.get("_batch_size")
    # The enumerator is what applies constraints, and the user may have given it its own.
    constraints = getattr(held.get("_enumerator"), "_constraints", held.get("_constraints")) or {}
    call.constraints = {name: describe.changed_fields(c) for name, c in constraints.items() if c}
    if "_topology" in held:
        call.topology = estimates.topology(held["_topology"])


@guarded
def _add_reservation(call: PlannerCall, policy: Any, available: list[Storage]) -> None:
    if policy:
        dense, inputs = (getattr(policy, name, None) for name in ("_dense_storage", "_kjt_storage"))
        call.reservation = Reservation(
            policy=describe.component(policy),
            available=available,
            dense=dense and estimates.storage(dense),
            inputs=inputs and estimates.storage(inputs),
        )


@guarded
def _add_tables(call: PlannerCall, model: Any, sharders: Any) -> None:
    call.sharders = [describe.component(sharder) for sharder in sharders]
    if model is None or not call.topology:
        return
    device = call.topology.compute_device
    by_type = {sharder.module_type: sharder for sharder in sharders}
    for path, module, sharder in describe.shardable_modules(model, by_type):
        types = sharder.sharding_types(device)
        offered = {kind: sorted(sharder.compute_kernels(kind, device)) for kind in types}
        for table in describe.tables(module, path, sharder):
            call.tables.append(table)
            call.candidates.append(Candidates(name=table.name, module=path, offered=offered))


@guarded
def _add_options(call: PlannerCall, enumerator: Any, model: Any) -> None:
    if getattr(enumerator, "_last_stored_module", model) is not model:
        return  # it failed, and still holds an earlier search
    options = collections.defaultdict(list)
    for option in getattr(enumerator, "last_stored_search_space", None) or ():
        options[option.path, option.name].append(estimates.option(option))
    for table in call.candidates:
        table.options = options[table.module, table.name]
