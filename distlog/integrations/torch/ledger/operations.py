"""The methods of ProcessGroup that communicate, and how to read their arguments."""

from typing import Any, NamedTuple

# A call is measured as three things: the tensor that the rank gives; the number of values that
# all ranks must agree on, or -1; and the number that an all-to-all with split sizes expects, or -1.
Measured = tuple[Any, int, int]


class Operation(NamedTuple):
    """Says which argument is which. The core in C reads these fields in this order."""

    name: str
    given_at: int | None = None
    counted_at: int | None = None
    expected_at: int | None = None
    splits_at: int | None = None  # with no split sizes here or in the next, nothing is expected
    root_at: int | None = None  # the argument that has or is the root's rank


def first(tensors: Any) -> Any:
    """Most methods take a tensor, a list, or a list of lists."""
    while type(tensors) in (list, tuple):
        tensors = tensors[0] if tensors else None
    return tensors


def total(tensors: Any) -> int:
    return sum(map(total, tensors)) if type(tensors) in (list, tuple) else tensors.numel()


def measure(operation: Operation, args: tuple[Any, ...]) -> Measured:
    _, given_at, counted_at, expected_at, splits_at, _ = operation
    if given_at is None or counted_at is None:
        return None, -1, -1
    expected = -1
    if expected_at is not None and (splits_at is None or args[splits_at] or args[splits_at + 1]):
        expected = total(args[expected_at])
    return first(args[given_at]), total(args[counted_at]), expected


BARRIER = Operation("barrier")
MONITORED_BARRIER = Operation("monitored_barrier")
# No version of torch has all of these names.
_METHODS = {
    Operation("all_reduce", given_at=0, counted_at=0): "allreduce allreduce_coalesced",
    Operation("broadcast", given_at=0, counted_at=0, root_at=1): "broadcast",
    Operation("reduce", given_at=0, counted_at=0, root_at=1): "reduce",
    Operation("gather", given_at=1, counted_at=1, root_at=2): "gather",
    Operation("scatter", given_at=0, counted_at=0, root_at=2): "scatter",
    # The output is counted, since NCCL lets the ranks give different sizes if all expect the same.
    Operation("all_gather", given_at=1, counted_at=0): "allgather allgather_coalesced"
    " _allgather_base allgather_into_tensor_coalesced all_gather_single"
    " all_gather_single_coalesced",
    Operation("reduce_scatter", given_at=1, counted_at=1): "reduce_scatter _reduce_scatter_base"
    " reduce_scatter_tensor_coalesced reduce_scatter_single reduce_scatter_single_coalesced",
    Operation("all_to_all", given_at=1, counted_at=1, expected_at=0, splits_at=2): "alltoall_base"
    " all_to_all_single",
    Operation("all_to_all", given_at=1, counted_at=1, expected_at=0): "alltoall",
    BARRIER: "barrier",
}
BY_METHOD = {name: operation for operation, names in _METHODS.items() for name in names.split()}
