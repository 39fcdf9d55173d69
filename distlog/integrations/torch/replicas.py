"""Records each model's parameters before DDP or FSDP compares or splits them."""

import collections
import hashlib
import re
import sys
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from distlog.events.ranks import encode_ranks
from distlog.events.setup import BUFFER, FROZEN, TRAINED, Replica, UnusedParameters, Weight
from distlog.integrations.torch import fsdp, holdings
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import FSDP2_STATE

_MAX_WEIGHTS = 4000
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+:([ \d]+)")
_numbers = collections.Counter[str]()
_reduced: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()  # names, by DDP


def _attach_ddp(module: Any) -> None:
    # DDP lists them just before it checks them against rank 0's.
    wrap(module.DistributedDataParallel, "_build_params_for_reducer", after(_see_ddp))
    active().on_failure.append(_name_unused)
    active().on_fork.append(_numbers.clear)


def _attach_fsdp(module: Any) -> None:
    fsdp.before_init.append(_see_fsdp)


def _attach_fully_shard(module: Any) -> None:
    fsdp.before_first_call.append(_see_fully_shard)


def _see_ddp(result: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    is_new = ddp not in _reduced
    _reduced[ddp] = [names.get(id(parameter), "?") for parameter in result[0]]
    if is_new and hasattr(ddp, "parameters_to_ignore"):
        buffers = ddp.module.named_buffers() if ddp.broadcast_buffers else ()
        tensors = [*ddp.module.named_parameters(), *buffers]
        shared = [pair for pair in tensors if pair[0] not in ddp.parameters_to_ignore]
        _record("DistributedDataParallel", holdings.ranks_of(ddp.process_group), shared)


@guarded
def _see_fsdp(arguments: dict[str, Any]) -> None:
    # What is ignored may rightly differ, and may be given as an iterator that must not be used up.
    if not arguments or arguments.get("ignored_modules") or arguments.get("ignored_states"):
        return
    mesh, groups = arguments.get("device_mesh"), arguments.get("process_group")
    group = groups[0] if isinstance(groups, tuple) else groups
    ranks = mesh.mesh.flatten().tolist() if mesh is not None else holdings.ranks_of(group)
    named = arguments["module"].named_parameters()
    whole = [pair for pair in named if not getattr(pair[1], "_fsdp_flattened", False)]
    _record("FullyShardedDataParallel", ranks, whole)


@guarded
def _see_fully_shard(root: Any) -> None:
    if sharded := [pair for pair in root.named_parameters() if hasattr(pair[1], "device_mesh")]:
        mesh = sharded[0][1].device_mesh
        alike = [pair for pair in sharded if pair[1].device_mesh == mesh]
        _record("fully_shard", mesh.mesh.flatten().tolist(), alike)


def _record(wrapper: str, ranks: list[int], tensors: Iterable[tuple[str, Any]]) -> None:
    if len(ranks) < 2:
        return
    weights = [_weight(name, tensor) for name, tensor in tensors]
    if rest := weights[_MAX_WEIGHTS:]:
        digest = hashlib.sha256(repr([weight[1:] for weight in rest]).encode()).hexdigest()[:8]
        weights[_MAX_WEIGHTS:] = [Weight("(all later ones)", [len(rest)], digest, TRAINED)]
    key = encode_ranks(ranks)
    _numbers[key] += 1
    active().emit(Replica(wrapper=wrapper, ranks=key, number=_numbers[key] - 1, weights=weights))


def _weight(name: str, tensor: Any) -> Weight:
    torch = sys.modules["torch"]
    role = TRAINED if tensor.requires_grad else FROZEN
    shape = [] if torch.nn.parameter.is_lazy(tensor) else list(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Weight(name, shape, dtype, role if isinstance(tensor, torch.nn.Parameter) else BUFFER)


def _name_unused(error: BaseException) -> None:
    """DDP's error has only indices, unless the job is run again in debug mode."""
    is_plain = type(error) is RuntimeError and error.args and type(error.args[0]) is str
    if not (is_plain and (found := _UNUSED.search(error.args[0]))):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = [id(frame.f_locals.get("self")) for frame in frames[-3:]]
    for ddp, names in list(_reduced.items()):
        if id(ddp) in owners:
            indices = [index for index in map(int, found[1].split()) if index < len(names)]
            active().observe(UnusedParameters(names=[names[index] for index in indices]))


INTEGRATION = Integration(
    "torch.replicas",
    {
        "torch.nn.parallel.distributed": _attach_ddp,
        "torch.distributed.fsdp.fully_sharded_data_parallel": _attach_fsdp,
        FSDP2_STATE: _attach_fully_shard,
    },
)
