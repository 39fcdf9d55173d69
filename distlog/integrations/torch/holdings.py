"""Knows how each library holds a weight: this rank's piece of it, its whole size, its replicas."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from distlog.integrations.torch.tensors import leaves
from distlog.recording.torch_versions import fsdp_parameter_groups

_WRAPPERS = ("DistributedModelParallel", "DistributedDataParallel", "FullyShardedDataParallel")

# By each wrapped module: the ranks that hold replicas, and the ids of those weights by name.
# A weak reference to a weight itself would make `swap_tensors` refuse it.
_replicated: weakref.WeakKeyDictionary[Any, tuple[list[int], dict[str, int]]]
_replicated = weakref.WeakKeyDictionary()


def is_a(value: Any, class_name: str) -> bool:
    """Goes by the class's name, since its library need not be imported."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def unwrapped(module: Any) -> Any:
    """Returns the user's module inside any wrappers for data or model parallelism."""
    while any(is_a(module, wrapper) for wrapper in _WRAPPERS):
        module = module.module
    return module


def uncompiled(module: Any) -> Any:
    return module._orig_mod if is_a(module, "OptimizedModule") else module


def ranks_of(group: Any) -> list[int]:
    """None stands for the default group."""
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    return sorted(c10d._world.pg_group_ranks.get(group or c10d._world.default_pg, ()))


def mesh_ranks(mesh: Any, dimensions: Iterable[int] | None = None) -> list[int]:
    """Returns the ranks that differ from this one only along these dimensions of a DeviceMesh."""
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    along = range(mesh.ndim) if dimensions is None else set(dimensions)
    index = tuple(slice(None) if at in along else place for at, place in enumerate(coordinate))
    with leaves.unseen():
        return sorted(mesh.mesh[index].flatten().tolist())


def crossed(first: list[int], second: list[int]) -> list[int]:
    """Returns the plane that two of this rank's groups span in a regular grid of ranks."""
    if len(first) < 2 or len(second) < 2:
        return max(first, second, key=len)
    shared = set(first) & set(second)
    if len(shared) != 1:
        return first
    [rank] = shared
    return sorted({one + other - rank for one in first for other in second})


def note_replicas(module: Any, ranks: list[int], weights: Iterable[tuple[str, Any]]) -> None:
    """Lists the weights at once, since a script that bypasses the wrapper may not keep it."""
    _replicated[module] = ranks, {name: id(weight) for name, weight in weights}


def wrapper_replicas() -> dict[int, list[int]]:
    """Returns the ranks over which a wrapper replicates a weight, by the weight's id."""
    return {
        id(weight): ranks
        for module, (ranks, ids) in list(_replicated.items())
        for name, weight in module.named_parameters()
        if ids.get(name) == id(weight)
    }


def replicas(weight: Any, by_wrapper: dict[int, list[int]], tensor_group: list[int]) -> list[int]:
    """Returns the ranks whose `local(weight)` should equal this rank's."""
    # A data-parallel table is a slice of the weights that DDP was given.
    table = getattr(weight, "_original_tensor", weight)
    ranks = by_wrapper.get(id(table)) or by_wrapper.get(id(weight), [])
    if is_distributed(weight):
        mesh = weight.device_mesh
        copied = [at for at, placement in enumerate(weight.placements) if placement.is_replicate()]
        ranks = crossed(ranks, mesh_ranks(mesh, copied))
        is_placed = len(set(mesh_ranks(mesh)) & set(tensor_group)) > 1
        return ranks if is_placed else crossed(ranks, tensor_group)
    # DDP and FSDP 1 turn a tensor-parallel weight into a plain tensor that holds one shard.
    may_be_split = hasattr(weight, "_st_info") or is_piece(weight)
    return ranks if may_be_split else crossed(ranks, tensor_group)


def is_distributed(weight: Any) -> bool:
    return hasattr(weight, "_local_tensor") and hasattr(weight, "placements")


def is_piece(weight: Any) -> bool:
    """Says whether other ranks may hold other parts of this weight."""
    if is_distributed(weight):
        return not all(placement.is_replicate() for placement in weight.placements)
    return hasattr(weight, "ds_tensor") or getattr(weight, "_fsdp_flattened", False)


def is_fused(weight: Any) -> bool:
    """TorchRec lists such a table as a parameter, though its kernel updates it."""
    in_backward = getattr(weight, "_in_backward_optimizers", ())
    return any("Fused" in type(optimizer).__name__ for optimizer in in_backward)


def local(weight: Any) -> Any:
    """Returns this rank's values as a plain tensor, or None if there are none that can be read."""
    torch = sys.modules["torch"]
    piece = getattr(weight, "ds_tensor", None)  # under DeepSpeed's ZeRO 3
    if piece is None:
        piece = getattr(weight, "_local_tensor", weight)
    # Such a subclass, as of a quantized weight, may have no memory behind its shape.
    is_wrapper = type(piece).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(piece):
        return None
    return piece.data if leaves.is_readable(piece.data) else None


def fsdp_groups(model: Any) -> Iterator[Any]:
    """Yields the groups of parameters that `fully_shard` has made in a model."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            yield from fsdp_parameter_groups(module._get_fsdp_state())


def named_weights(model: Any) -> list[tuple[str, Any]]:
    """Returns the weights that are updated, also while `fully_shard` has gathered copies there."""
    sharded = {}
    if hasattr(type(model), "_get_fsdp_state"):
        held = (param for group in fsdp_groups(model) for param in group.fsdp_params)
        sharded = {id(getattr(p, "_unsharded_param", None)): p.sharded_param for p in held}
    return [(name, sharded.get(id(weight), weight)) for name, weight in model.named_parameters()]


def whole_sizes(root: Any, model: Any) -> dict[int, tuple[int, bool]]:
    """Returns each weight's number of values on all ranks and whether it is trained, by its id."""
    torch, sizes = sys.modules["torch"], {}
    for module in (root, *model.modules()):
        if is_a(module, "FullyShardedDataParallel") and module._handle:
            flat = module._handle.flat_param
            sizes[id(flat)] = sum(flat._numels), flat.requires_grad
    tables = (module for module in model.modules() if is_a(module, "ShardedEmbeddingModule"))
    of_tables = {id(weight) for module in tables for weight in torch.nn.Module.parameters(module)}
    for _, weight in named_weights(model):
        is_table = id(weight) in of_tables or hasattr(weight, "_original_tensor")
        is_flattened = getattr(weight, "_fsdp_flattened", False)
        if not (is_table or is_flattened or torch.nn.parameter.is_lazy(weight)):
            sizes[id(weight)] = whole_size(weight), weight.requires_grad
    return sizes


def whole_size(weight: Any) -> int:
    if hasattr(weight, "ds_numel"):
        return weight.ds_numel
    if spec := getattr(weight, "_st_info", None):
        return spec.shape.numel()
    return weight.numel()
