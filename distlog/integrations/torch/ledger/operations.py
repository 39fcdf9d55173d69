"""The methods of ProcessGroup that communicate, and how to read their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

# A call is measured as three things: the tensor that the rank gives; the number of values that
# all ranks must agree on, or -1; and the number that an all-to-all with split sizes expects, or -1.
Measured = tuple[Any, int, int]


class Operation(NamedTuple):
    name: str
    measure: Callable[[tuple[Any, ...]], Measured]
    root_at: int | None = None  # the argument that has or is the root's rank


def first(tensors: Any) -> Any:
    """Most methods take a tensor, a list, or a list of lists."""
    while type(tensors) in (list, tuple):
        tensors = tensors[0] if tensors else None
    return tensors


def total(tensors: Any) -> int:
    return sum(map(total, tensors)) if type(tensors) in (list, tuple) else tensors.numel()


def _same_everywhere(args: tuple[Any, ...]) -> Measured:
    tensors = args[0]
    if type(tensors) is list and len(tensors) == 1:
        return tensors[0], tensors[0].numel(), -1
    return first(tensors), total(tensors), -1


def _by_output(args: tuple[Any, ...]) -> Measured:
    """NCCL lets the ranks give different sizes, if all expect the same."""
    return first(args[1]), total(args[0]), -1


def _by_input(args: tuple[Any, ...]) -> Measured:
    return first(args[1]), total(args[1]), -1


def _split(args: tuple[Any, ...]) -> Measured:
    has_splits = args[2] or args[3]
    return args[1], args[1].numel(), args[0].numel() if has_splits else -1


def _listed(args: tuple[Any, ...]) -> Measured:
    return first(args[1]), total(args[1]), total(args[0])


def _no_tensor(args: tuple[Any, ...]) -> Measured:
    return None, -1, -1


BARRIER = Operation("barrier", _no_tensor)
MONITORED_BARRIER = Operation("monitored_barrier", _no_tensor)
# No version of torch has all of these names.
_METHODS = {
    Operation("all_reduce", _same_everywhere): "allreduce allreduce_coalesced",
    Operation("broadcast", _same_everywhere, 1): "broadcast",
    Operation("reduce", _same_everywhere, 1): "reduce",
    Operation("gather", _by_input, 2): "gather",
    Operation("scatter", _same_everywhere, 2): "scatter",
    Operation("all_gather", _by_output): "allgather allgather_coalesced _allgather_base"
    " allgather_into_tensor_coalesced all_gather_single all_gather_single_coalesced",
    Operation("reduce_scatter", _by_input): "reduce_scatter _reduce_scatter_base"
    " reduce_scatter_tensor_coalesced reduce_scatter_single reduce_scatter_single_coalesced",
    Operation("all_to_all", _split): "alltoall_base all_to_all_single",
    Operation("all_to_all", _listed): "alltoall",
    BARRIER: "barrier",
}
BY_METHOD = {name: operation for operation, names in _METHODS.items() for name in names.split()}
