"""Tells stored values that no job can have recorded, before a reader builds anything on them."""

import math
from collections.abc import Callable
from typing import Any

from distlog.events.codec import Payload
from distlog.events.collectives import Group
from distlog.events.job import Clock, Exit, Memory, Node, ProcessGroup, Resumed, Stall, Start, Steps
from distlog.events.learning import Batch, CheckedWeights
from distlog.events.ranks import MAX_RANK, rank_spans
from distlog.events.setup import Replica
from distlog.events.sharding import Placement, PlannerCall, Sharding
from distlog.events.timing import TimeWindow

_UNPLACED = -1  # the rank of a shard for which the planner found none


def check_for(kind: type[Payload]) -> Callable[[Any], object]:
    """The function raises ValueError for a value by which a reader would size its work, or divide.

    It is chosen once for a kind, since matching an event takes as long as decoding it.
    """
    checks = (check for kinds, check in _CHECKS.items() if issubclass(kind, kinds))
    return next(checks, lambda event: None)


def _check_steps(event: Steps) -> None:
    if event.count < 1:
        raise ValueError(f"it is of {event.count} steps")


def _check_window(event: TimeWindow) -> None:
    if event.steps < 0 or not math.isfinite(sum(event.spent_ms)):
        raise ValueError(f"it is of {event.steps} steps that took {sum(event.spent_ms)} ms")


def _check_sharding(event: Sharding) -> None:
    rank_spans(event.group)
    _check_plan(event.plan)


def _check_planner_call(event: PlannerCall) -> None:
    if event.topology:
        _check_world_size(event.topology.world_size)
        _check_world_size(event.topology.local_world_size)
    _check_plan(event.plan)


def _check_world_size(size: int) -> None:
    if not 1 <= size <= MAX_RANK:
        raise ValueError(f"a world size of {size} is not between 1 and {MAX_RANK:,}")


def _check_ranks(*ranks: int) -> None:
    for rank in ranks:
        if not 0 <= rank < MAX_RANK:
            raise ValueError(f"rank {rank} is not between 0 and {MAX_RANK - 1:,}")


def _check_plan(plan: list[Placement]) -> None:
    for placement in plan:
        for shards in placement.shards:
            if not _UNPLACED <= shards.rank < shards.rank + shards.count <= MAX_RANK:
                raise ValueError(f"{shards.count} shards cannot begin at rank {shards.rank}")
            if len(shards.sizes) != 2 or len(shards.offsets) != 2:
                raise ValueError(f"a shard of {placement.name} does not have rows and columns")


_CHECKS: dict[tuple[type[Payload], ...], Callable[[Any], object]] = {
    (Group, Replica): lambda event: rank_spans(event.ranks),
    (Steps,): _check_steps,
    (TimeWindow,): _check_window,
    (Start, ProcessGroup): lambda event: _check_world_size(event.world_size),
    (Exit, Memory, Stall, Resumed): lambda event: _check_ranks(event.rank),
    (Node, Clock): lambda event: _check_ranks(*event.ranks),
    (Batch,): lambda event: event.replicas and rank_spans(event.replicas),
    (CheckedWeights,): lambda event: list(map(rank_spans, event.groups)),
    (Sharding,): _check_sharding,
    (PlannerCall,): _check_planner_call,
}
