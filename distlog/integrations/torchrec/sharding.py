"""Records the plan that a rank really applies. Every route ends in a sharder's `shard`."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from distlog.events.ranks import encode_ranks
from distlog.events.sharding import Placement, Sharding, Shards, TableConfig, pack
from distlog.integrations.metrics import fused_rates
from distlog.integrations.torch import root_model
from distlog.integrations.torchrec import (
    allocation,
    describe,
    inputs,
    lookup_times,
    replication,
    unsharded,
)
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, arguments_of, wrap, wrap_family
from distlog.recording.recorder import active


class _Route(threading.local):
    """Describes the user's call that is sharding modules now."""

    name: str | None = None
    number = 0
    modules: tuple[tuple[str, int], ...] = ()  # of its plan: each path, and the id of its part


_route = _Route()
_calls = itertools.count()
_sharding = Nesting()  # ITEP's sharder calls the plain one


@contextlib.contextmanager
def _routed(name: str, plan: Any) -> Iterator[bool]:
    outermost = _route.name is None
    if outermost:
        _route.name, _route.number = name, next(_calls)
    if outermost or not _route.modules:  # a subclass may make the plan, or hide it in **kwargs
        parts = getattr(plan, "plan", None) or {}
        _route.modules = tuple(sorted((path, id(parts[path])) for path in parts))
    try:
        with root_model.wrapping:
            yield outermost
    finally:
        if outermost:
            _route.name = None


def _attach_model_parallel(module: Any) -> None:
    def wrapper(original: Any) -> Any:
        def init(self: Any, *args: Any, **kwargs: Any) -> Any:
            plan = arguments_of(original, (self, *args), kwargs).get("plan")
            with _routed(type(self).__name__, plan) as outermost:
                result = original(self, *args, **kwargs)
            if outermost:
                root_model.adopt_wrapper(self, type(self).__name__)
                unsharded.record(self, _route.number)
                replication.follow(self, _route.number)
            return result

        return init

    wrap_family(module.DistributedModelParallel, "__init__", wrapper)
    root_model.observe_direct_forward(module.DistributedModelParallel)


def _attach_shard_modules(module: Any) -> None:
    def wrapper(original: Any) -> Any:
        def shard_modules(*args: Any, **kwargs: Any) -> Any:
            plan = arguments_of(original, args, kwargs).get("plan")
            with _routed("shard_modules", plan) as outermost:
                model = original(*args, **kwargs)
            if outermost:
                root_model.adopt(model, model, "shard_modules")
                unsharded.record(model, _route.number)
            return model

        return shard_modules

    # The private one, which is looked up at each call and so reaches earlier imports too.
    wrap(module, "_shard_modules", wrapper)


def _attach_sharders(types: Any) -> None:
    wrap_family(types.ModuleSharder, "shard", _wrap_shard)
    wrap_family(types.ModuleSharder, "reshard", _wrap_reshard)


def _usual_shard(
    self: Any, module: Any, params: Any, env: Any, device: Any = None, module_fqn: Any = None
) -> None:
    """Names the arguments for a subclass that takes *args and **kwargs."""


def _wrap_shard(original: Any) -> Any:
    def shard(*args: Any, **kwargs: Any) -> Any:
        with _sharding as outermost, _routed("shard", None):
            # Before, since sharding with a plan that the peers do not share can hang.
            given = arguments_of(_usual_shard, args, kwargs) or arguments_of(original, args, kwargs)
            event = _record(given) if outermost else None
            sharded = original(*args, **kwargs)
        if event:
            _measure(sharded, event)
        return sharded

    return shard


def _wrap_reshard(original: Any) -> Any:
    def reshard(*args: Any, **kwargs: Any) -> Any:
        with _sharding as outermost, _routed("reshard", None):
            sharded = original(*args, **kwargs)
            if outermost:
                _record_reshard(sharded)
        return sharded

    return reshard


@guarded
def _record(arguments: dict[str, Any]) -> Sharding | None:
    if len(arguments) < 4:
        return None
    sharder, module, plan, env, *_ = arguments.values()
    # Not every sharder is told its module's path, but it is given that module's part of the plan.
    in_plan = (path for path, part in _route.modules if part == id(plan))
    path = arguments.get("module_fqn") or next(in_plan, "")
    tables = describe.tables(module, path, sharder)
    event = Sharding(
        call=_route.number,
        route=_route.name or "shard",
        module=path,
        group=encode_ranks(_group_ranks(env)),
        global_ranks=hasattr(env, "sharding_pg"),
        device=getattr(arguments.get("device"), "type", "cpu"),
        sharder=describe.component(sharder),
        tables=tables,
        plan=_placements(plan, path, tables, len(_group_ranks(env))),
        modules=[path for path, _ in _route.modules],
        whole_bytes=_whole_bytes(sharder, module),
    )
    active().emit(event)
    return event


def _whole_bytes(sharder: Any, module: Any) -> dict[str, int]:
    """Returns the bytes of tables that are not on meta.

    Inference needs its weights, so has none.
    """
    parameters = {} if "Quant" in type(sharder).__name__ else sharder.shardable_parameters(module)
    return {name: weight.nbytes for name, weight in parameters.items() if not weight.is_meta}


@guarded
def _record_reshard(sharded: Any) -> None:
    if before := inputs.applied(sharded):
        world_size = len(_group_ranks(sharded._env))
        plan = _placements(sharded.module_sharding_plan, before.module, before.tables, world_size)
        event = replace(before, call=_route.number, route="reshard", plan=plan)
        event.modules, event.whole_bytes = [], {}
        active().emit(event)
        _measure(sharded, event)


def _measure(sharded: Any, event: Sharding) -> None:
    allocation.record(sharded, event)
    fused_rates.follow(sharded, event.module)
    inputs.track(sharded, event)
    lookup_times.follow(sharded, event)


def _group_ranks(env: Any) -> list[int]:
    group = getattr(env, "sharding_pg", None) or getattr(env, "process_group", None)
    if group is None:  # inference shards for several devices in one process
        return list(range(getattr(env, "world_size", 1)))
    return list(sys.modules["torch.distributed"].get_process_group_ranks(group))


def _placements(
    plan: Any, path: str, tables: list[TableConfig], world_size: int
) -> list[Placement]:
    if not isinstance(plan, dict):
        return []
    shapes = {table.name: [table.rows, table.dim] for table in tables}
    return [
        Placement(
            name=name,
            module=path,
            sharding_type=choice.sharding_type,
            compute_kernel=choice.compute_kernel,
            shards=pack(_shards(choice, shapes.get(name, [0, 0]), world_size)),
        )
        for name, choice in plan.items()
    ]


def _shards(choice: Any, shape: list[int], world_size: int) -> Iterator[Shards]:
    pieces = getattr(choice.sharding_spec, "shards", None)
    if not pieces:  # data-parallel
        for rank in choice.ranks or range(world_size):
            yield Shards(rank=int(rank), offsets=[0, 0], sizes=shape)
        return
    listed = choice.ranks if choice.ranks and len(choice.ranks) == len(pieces) else None
    for index, piece in enumerate(pieces):
        yield Shards(
            rank=int(listed[index] if listed else piece.placement.rank() or 0),
            offsets=[int(offset) for offset in piece.shard_offsets],
            sizes=[int(size) for size in piece.shard_sizes],
        )


INTEGRATION = Integration(
    "torchrec.sharding",
    {
        "torchrec.distributed.types": _attach_sharders,
        "torchrec.distributed.model_parallel": _attach_model_parallel,
        "torchrec.distributed.shard": _attach_shard_modules,
    },
)
