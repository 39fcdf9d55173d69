"""Rebuilds the recorded planner from TorchRec's own parts, and names those that it replaces."""

import copy
import enum
import inspect
import sys
from typing import Any

from torchrec.distributed import planner as torchrec_planner
from torchrec.distributed.planner import types
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator

from distlog.analysis.plans.ignored import own_enumerator
from distlog.analysis.plans.shapes import of_rank
from distlog.events.sharding import Component, PlannerCall, Storage, Topology
from distlog.integrations.torchrec import describe
from distlog.replan.constraints import member

_TIERS = {"hbm": "hbm_bytes", "ddr": "ddr_bytes", "ssd": "ssd_bytes"}


def build(call: PlannerCall, constraints: dict[str, Any], replaced: list[str]) -> Any:
    assert call.topology
    topology = _topology(call.topology)
    shared = {"topology": topology, "constraints": constraints or None}
    defaults = torchrec_planner.EmbeddingShardingPlanner(**shared, stats=[])

    def part(recorded: Component | None, usual: list[Any], role: str) -> Any:
        return recorded and _part(recorded, usual, shared, role, replaced)

    usual = defaults._enumerator._estimators
    estimators = [part(estimator, usual, "estimator") for estimator in call.estimators]
    if not all(estimators):  # one for time and one for bytes are needed
        kept = list(filter(None, estimators))
        estimators = kept + [
            e for e in usual if type(e).__name__ not in (type(k).__name__ for k in kept)
        ]
    proposers = [part(proposer, defaults._proposers, "proposer") for proposer in call.proposers]
    if not all(proposers):
        proposers += defaults._proposers
    if call.planner != type(defaults).__name__:
        replaced.append(f"the planner {call.planner} with TorchRec's")
    if call.enumerator and (
        own_enumerator(call) or call.enumerator.name != EmbeddingEnumerator.__name__
    ):
        replaced.append(f"the enumerator {call.enumerator.name} with TorchRec's")
    replaced += [f"the callback {name} with nothing" for name in call.callbacks]
    enumerator = EmbeddingEnumerator(**shared, batch_size=call.batch_size, estimator=estimators)
    _keep_order(enumerator, call)
    return torchrec_planner.EmbeddingShardingPlanner(
        **shared,
        batch_size=call.batch_size,
        enumerator=enumerator,
        storage_reservation=_Replayed(call.reservation.available if call.reservation else []),
        proposer=list(filter(None, proposers)),
        partitioner=part(call.partitioner, [defaults._partitioner], "partitioner"),
        performance_model=part(call.perf_model, [defaults._perf_model], "performance model"),
        stats=[],
    )


def _topology(recorded: Topology) -> Any:
    accepted = inspect.signature(torchrec_planner.Topology).parameters
    numbers = {k: v for k, v in recorded.settings.items() if isinstance(v, float | int)}
    caps = {
        f"{tier}_cap": [getattr(rank, field) for rank in recorded.capacity]
        for tier, field in _TIERS.items()
        if f"{tier}_cap" in accepted
    }
    uneven = {name: sizes for name, sizes in caps.items() if len(set(sizes)) > 1}
    return torchrec_planner.Topology(
        world_size=recorded.world_size,
        local_world_size=recorded.local_world_size,
        compute_device=recorded.compute_device,
        custom_topology_data=types.CustomTopologyData(uneven, recorded.world_size)
        if uneven
        else None,
        **{name: sizes[0] for name, sizes in caps.items()},
        **{name: value for name, value in numbers.items() if name in accepted},
    )


def _part(
    recorded: Component, usual: list[Any], shared: dict[str, Any], role: str, replaced: list[str]
) -> Any:
    for default in usual:
        if describe.component(default) == recorded:
            return copy.copy(default)
    # A run may come from anywhere, so its names select only from the planner's own modules.
    ours = recorded.module.startswith("torchrec.distributed.planner.")
    cls = getattr(sys.modules.get(recorded.module), recorded.name, None) if ours else None
    bases = (types.ShardEstimator, types.Proposer, types.Partitioner, types.PerfModel)
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        replaced.append(f"the {role} {recorded.name} with TorchRec's default")
        return None
    parameters = inspect.signature(cls).parameters
    arguments = {name: value for name, value in shared.items() if name in parameters}
    for name, value in recorded.settings.items():
        if name not in parameters or isinstance(value, dict):
            replaced.append(f"{recorded.name}'s {name} with its default")
        elif isinstance(default := parameters[name].default, enum.Enum):
            arguments[name] = member(type(default), value)
        else:
            arguments[name] = value
    return cls(**arguments)


def _keep_order(enumerator: Any, call: PlannerCall) -> None:
    """The planner breaks ties by the options' order, which varies with Python's hash seed."""
    tables = {(table.module, table.name): index for index, table in enumerate(call.candidates)}
    options = {
        (table.module, table.name, option.sharding_type, option.compute_kernel): index
        for table in call.candidates
        for index, option in enumerate(table.options)
    }
    enumerate_options = enumerator.enumerate

    def position(option: Any) -> tuple[int, int]:
        key = (option.path, option.name)
        return tables.get(key, 0), options.get(
            (*key, option.sharding_type, option.compute_kernel), 0
        )

    enumerator.enumerate = lambda **given: sorted(enumerate_options(**given), key=position)


class _Replayed(types.StorageReservation):  # type: ignore[misc]
    _percentage = 0.0  # TorchRec reads it to word a failure

    def __init__(self, available: list[Storage]) -> None:
        self._available = available
        self._reserved = None

    def reserve(self, topology: Any, *args: Any, **kwargs: Any) -> Any:
        self._reserved = reserved = copy.deepcopy(topology)
        if not self._available:
            return reserved
        for device in reserved.devices:
            left = of_rank(self._available, device.rank)
            for tier, field in _TIERS.items():
                setattr(device.storage, tier, getattr(left, field))
        return reserved

    @property
    def last_reserved_topology(self) -> Any:
        return self._reserved
