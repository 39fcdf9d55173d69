"""Enters functional collectives into the ledger: those of DTensor and of compiled graphs too.

They are operators, which reach the process group from C++. Eager and generated code both call an
operator's `_op` last, behind the object that Dynamo knows, so that is what is wrapped.

A group's own hooks would do too, but only from torch 2.14. They would also run for every other
call, and take the GIL for each of DDP's buckets while the reducer holds its lock.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.integrations.torch.ledger import book as books
from distlog.integrations.torch.ledger import operations
from distlog.integrations.torch.ledger.book import Book
from distlog.integrations.torch.ledger.groups import Series
from distlog.integrations.torch.ledger.operations import Measured
from distlog.interruptions import pass_on
from distlog.recording.guard import survive
from distlog.recording.patching import Nesting, Wrapper, transparent
from distlog.recording.torch_versions import never_compile
from distlog.store.ring import ISSUED, RETURNED, WAITING

_MAX_UNWAITED = 1024  # results that nobody waits for must not pile up
_unwaited: dict[int, tuple[Series, int]] = {}  # with each call's serial, by its result's address
_calling = Nesting()  # a mode of torch functions calls the operator once more


class _Operator(NamedTuple):
    name: str
    measure: Callable[[tuple[Any, ...]], Measured]
    root_at: int | None = None


def _as_given(args: tuple[Any, ...]) -> Measured:
    return operations.first(args[0]), operations.total(args[0]), -1


def _gathered(args: tuple[Any, ...]) -> Measured:
    return operations.first(args[0]), operations.total(args[0]) * args[1], -1


def _split(args: tuple[Any, ...]) -> Measured:
    tensor, rows_expected = args[0], sum(args[1])
    return tensor, tensor.numel(), rows_expected * math.prod(tensor.shape[1:])


# These are measured as ProcessGroup's methods are, since one rank may compile what another does
# not. No version of torch has all of the names.
_OPERATORS = {
    _Operator("all_reduce", _as_given): "all_reduce all_reduce_ all_reduce_coalesced"
    " all_reduce_coalesced_",
    _Operator("broadcast", _as_given, 1): "broadcast broadcast_",
    _Operator("all_gather", _gathered): "all_gather_into_tensor all_gather_into_tensor_out"
    " all_gather_into_tensor_coalesced",
    _Operator("reduce_scatter", _as_given): "reduce_scatter_tensor reduce_scatter_tensor_out"
    " reduce_scatter_tensor_coalesced",
    _Operator("all_to_all", _split): "all_to_all_single",
    _Operator("all_to_all", _as_given): "shard_dim_alltoall",
}


def attach(functional: Any) -> None:
    ops = sys.modules["torch"].ops
    for namespace in (ops._c10d_functional, ops._c10d_functional_autograd, ops._dtensor):
        for operation, names in _OPERATORS.items():
            for name in names.split():
                if packet := getattr(namespace, name, None):
                    parameters = [one.name for one in packet.default._schema.arguments]
                    _wrap_operator(packet, _recording(operation, parameters.index("group_name")))
    _wrap_operator(ops._c10d_functional.wait_tensor, _wrap_wait)


def _wrap_operator(packet: Any, wrapper: Wrapper) -> None:
    for operator in (packet, packet.default):
        call = never_compile(transparent(wrapper(operator._op)))
        operator._op = functools.update_wrapper(call, operator._op)
    # TorchScript knows an operator by the identity of this function.
    sys.modules["torch"].jit._builtins._register_builtin(packet._op, packet._qualified_op_name)


def _recording(operation: _Operator, group_at: int) -> Wrapper:
    def wrapper(original: Callable[..., Any]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            book, entered = books.process.book, None
            if book is None or len(args) <= group_at or not _is_real(operations.first(args[0])):
                return original(*args, **kwargs)
            with _calling as is_outermost:
                try:
                    if is_outermost:
                        entered = _enter(book, operation, args[group_at], args)
                except Exception as error:
                    survive(error, "recording a collective")
                result = original(*args, **kwargs)
            if entered:
                _await_result(book, *entered, operations.first(result))
            return result

        return call

    return wrapper


def _is_real(tensor: Any) -> bool:
    """A tracer, a dispatch mode or a subclass makes no call, or calls the operator again for it."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        return False
    return not torch._C._len_torch_dispatch_stack() and torch._C._has_storage(tensor)


def _enter(
    book: Book, operation: _Operator, group: Any, args: tuple[Any, ...]
) -> tuple[Series, int] | None:
    c10d = sys.modules["torch"]._C._distributed_c10d
    try:
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        tensor, values, received = operation.measure(args)
    except (AttributeError, RuntimeError, TypeError) as error:  # torch will say what is wrong
        pass_on(error)
        return None
    if not isinstance(group, c10d.ProcessGroup) or not (series := book.counted(group, tensor)):
        return None
    root = None if operation.root_at is None else args[operation.root_at]
    site = book.sites.number(series, operation.name, tensor, root if type(root) is int else None)
    return series, book.enter(series, site, tensor.shape, values, received)


def _await_result(book: Book, series: Series, serial: int, result: Any) -> None:
    book.core.mark(serial, ISSUED)
    if _is_real(result):
        if len(_unwaited) >= _MAX_UNWAITED:
            _unwaited.clear()
        _unwaited[result.data_ptr()] = series, serial


def _wrap_wait(original: Callable[..., Any]) -> Any:
    def wait(*args: Any, **kwargs: Any) -> Any:
        book, call = books.process.book, None
        if _unwaited and args and _is_real(args[0]):
            call = _unwaited.pop(args[0].data_ptr(), None)
        if book is None or call is None:
            return original(*args, **kwargs)
        series, serial = call
        book.core.mark(serial, WAITING)
        outer = book.enter_wait(series)
        try:
            result = original(*args, **kwargs)
        finally:
            book.core.leave(outer)
        book.core.mark(serial, RETURNED)
        return result

    return wait
