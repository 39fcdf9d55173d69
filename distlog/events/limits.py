"""Tells stored values that no job can have recorded, before a reader builds anything on them."""

import math

from distlog.events.codec import Payload
from distlog.events.collectives import Group
from distlog.events.job import Clock, Exit, Memory, Node, ProcessGroup, Resumed, Stall, Start, Steps
from distlog.events.learning import Batch, CheckedWeights
from distlog.events.ranks import MAX_RANK, rank_spans
from distlog.events.setup import Replica
from distlog.events.sharding import Placement, PlannerCall, Sharding
from distlog.events.timing import TimeWindow

_UNPLACED = -1  # the rank of a shard for which the planner found none


def check(event: Payload) -> None:
    """Raises ValueError for a value by which a reader would size its work, or divide."""
    match event:
        case Group() | Replica():  # first, since a large job has most of these
            rank_spans(event.ranks)
        case Steps(count=count) if count < 1:
            raise ValueError(f"it is of {count} steps")
        case TimeWindow(steps=steps, spent_ms=spent_ms):
            if steps < 0 or not math.isfinite(sum(spent_ms)):
                raise ValueError(f"it is of {steps} steps that took {sum(spent_ms)} ms")
        case Start(world_size=size) | ProcessGroup(world_size=size):
            _check_world_size(size)
        case Exit(rank=rank) | Memory(rank=rank) | Stall(rank=rank) | Resumed(rank=rank):
            _check_ranks(rank)
        case Node(ranks=ranks) | Clock(ranks=ranks):
            _check_ranks(*ranks)
        case Batch(replicas=text) if text:
            rank_spans(text)
        case CheckedWeights(groups=groups):
            for text in groups:
                rank_spans(text)
        case Sharding(group=text, plan=plan):
            rank_spans(text)
            _check_plan(plan)
        case PlannerCall(topology=topology, plan=plan):
            if topology:
                _check_world_size(topology.world_size)
                _check_world_size(topology.local_world_size)
            _check_plan(plan)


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
