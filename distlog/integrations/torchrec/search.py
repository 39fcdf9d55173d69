"""Turns one `plan()` call into an event."""

import collections
import time
from typing import Any

from distlog.events.sharding import (
    Candidates,
    PlannerCall,
    PlannerFailure,
    Proposals,
    Reservation,
    Storage,
)
from distlog.integrations.torchrec import describe, estimates
from distlog.recording.guard import guarded


class Search:
    """Collects what one planner call reveals, from within the planner's list of Stats."""

    def __init__(self, planner: Any) -> None:
        self.planner = planner
        self.started = time.perf_counter()
        self.partitioner_calls = 0
        self.available: list[Storage] = []
        self.options: list[Any] = []
        self.chosen: list[Any] = []
        self.proposals: list[Proposals] = []

    def log(self, *args: Any, best_plan: Any = (), **kwargs: Any) -> None:
        self.chosen = list(best_plan)

    def add_proposals(self, told: dict[str, Any]) -> None:
        """Takes the arguments of TorchRec's `log_proposer_result`."""
        rating = told.get("best_perf_rating")
        self.proposals.append(
            Proposals(
                proposer=str(told["proposer_name"]),
                made=int(told["num_proposals"]),
                fitting=int(told["num_plans"]),
                best_rating=None if rating is None else float(rating),
            )
        )

    def describe(self, model: Any, sharders: Any, error: Exception | None) -> PlannerCall:
        held = vars(self.planner)
        call = PlannerCall(
            planner=type(self.planner).__name__,
            duration_ms=round((time.perf_counter() - self.started) * 1000, 3),
            partitioner_calls=self.partitioner_calls,
            proposals=self.proposals,
        )
        if error:
            reason = describe.value(getattr(error, "error_type", None))
            call.error = PlannerFailure(
                type=type(error).__name__, message=str(error), reason=reason
            )
        else:
            call.plan = [estimates.placement(option) for option in self.chosen]
        # Each part by itself: a planner of the user's own may lack or reshape any of them.
        _add_inputs(call, held)
        _add_reservation(call, held.get("_storage_reservation"), self.available)
        _add_tables(call, model, sharders)
        _add_options(call, self.options)
        return call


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
def _add_options(call: PlannerCall, enumerated: list[Any]) -> None:
    if not enumerated:  # the enumerator failed
        return
    options, ids = collections.defaultdict(list), {}
    for option in enumerated:
        options[option.path, option.name].append(estimates.option(option))
        ids[option.path, option.name] = float(sum(option.input_lengths))
    for table in call.candidates:
        table.options = options[table.module, table.name]
        table.ids_per_sample = ids.get((table.module, table.name))
    # The planner breaks ties by this order, which TorchRec takes from a set of strings.
    position = {key: index for index, key in enumerate(options)}
    call.candidates.sort(key=lambda table: position[table.module, table.name])
