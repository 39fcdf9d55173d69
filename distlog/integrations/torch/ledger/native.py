"""Says whose calls they are when C++ issues them for DDP. Their count is the sequence number's.

DDP allows one communication hook, and that is the user's.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from distlog.events.collectives import UNKNOWN_OP
from distlog.events.timing import COMMUNICATION
from distlog.integrations.torch import module_calls
from distlog.integrations.torch.ledger import book as books
from distlog.integrations.torch.ledger import operations
from distlog.integrations.torch.ledger.book import Book
from distlog.integrations.torch.ledger.groups import Series
from distlog.integrations.torch.ledger.timing import Started
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Unbound, Wrapper, after, transparent, wrap
from distlog.recording.torch_versions import never_compile

Leave = Callable[[bool], None]  # is told whether the call returned
_replicas: list[tuple["weakref.ref[Any]", Series]] = []


def _attach_distributed(dist: Any) -> None:
    if not dist.is_available():
        return
    never_compile(Unbound.__call__, nor_callees=False)
    checking = _issuing(UNKNOWN_OP, "DDP's check of the parameters")
    wrap(dist, "_verify_params_across_processes", _around(checking))
    wrap(dist, "_broadcast_coalesced", _around(_issuing("broadcast", "DDP's broadcast of weights")))


def _attach_autograd(autograd: Any) -> None:
    # torch itself swaps the two for a while, and then puts the first in the place of both.
    wrap(autograd.graph, "_engine_run_backward", _around(_enter_backward))
    autograd._engine_run_backward = autograd.graph._engine_run_backward


def _attach_ddp(module: Any) -> None:
    wrap(module.DistributedDataParallel, "_ddp_init_helper", after(_remember))


def _around(enter: Callable[..., Leave | None]) -> Wrapper:
    safely = guarded(enter)

    def wrapper(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (books.current and (leave := safely(books.current, *args))):
                return original(*args, **kwargs)
            has_returned = False
            try:
                result = original(*args, **kwargs)
                has_returned = True
                return result
            finally:
                _leave(leave, has_returned)

        return never_compile(transparent(call), nor_callees=False)

    return wrapper


@guarded
def _leave(leave: Leave, has_returned: bool) -> None:
    leave(has_returned)


def _series(book: Book, group: Any, tensor: Any) -> Series | None:
    """None where the backend has no sequence number, or Python sees its calls anyway."""
    own = book.series_of(group)
    if not own or tensor is None:
        return None
    series = own[0] if tensor.is_cpu else own[-1]
    series.device = tensor.device
    return series if series.sequence else None


def _issuing(op: str, issuer: str) -> Callable[..., Leave | None]:
    def enter(book: Book, group: Any = None, tensors: Any = None, *rest: Any) -> Leave | None:
        if not (series := _series(book, group, operations.first(tensors))):
            return None
        book.enter_native_code(series, book.sites.number(series, op, None, None, issuer), 1)
        started = book.timer.start(series) if book.timer.is_on else None
        outer = book.timeline.enter(COMMUNICATION)

        def leave(has_returned: bool) -> None:
            book.timeline.leave(outer)
            book.leave_native_code(series, has_returned)
            if started and has_returned:
                book.timer.stop(started)

        return leave

    return enter


def _remember(result: object, ddp: Any, parameters: Any = None, *args: Any, **kwargs: Any) -> None:
    book = books.current
    if book and (series := _series(book, ddp.process_group, operations.first(parameters))):
        _replicas[:] = [pair for pair in _replicas if pair[0]() is not None]
        _replicas.append((weakref.ref(ddp), series))


def _enter_backward(book: Book, outputs: Any = (), *rest: Any) -> Leave | None:
    # DDP sets this in a forward pass whose gradients it is going to reduce.
    due = [
        series
        for held, series in _replicas
        if series.issuer is None and getattr(held(), "require_forward_param_sync", False)
    ]
    if not due:
        return None
    reducing = list(dict.fromkeys(due))
    for series in reducing:
        site = book.sites.number(series, "all_reduce", None, None, "DDP's reduction of gradients")
        book.enter_native_code(series, site, 0)
    is_probed = not reducing[0].enqueues and book.reductions.begin_pass()
    is_timed = book.timer.is_on or is_probed
    stop_timing = _time_the_wait(book, reducing[0], outputs) if is_timed else None

    def leave(has_returned: bool) -> None:
        for series in reducing:
            book.leave_native_code(series, has_returned)
        if stop_timing:
            stop_timing(has_returned)
        if has_returned and not reducing[0].enqueues:
            book.reductions.end_pass()

    return leave


def _time_the_wait(book: Book, series: Series, outputs: Any) -> Leave | None:
    """DDP waits in a callback at the end of the pass. One that is queued first runs before it."""
    node = getattr(operations.first(outputs), "grad_fn", None)
    compiling = sys.modules.get("torch._dynamo.compiled_autograd")
    is_compiled = getattr(compiling, "compiled_autograd_enabled", False)  # it would trace a hook
    if node is None or is_compiled or module_calls.is_tracing():
        return None
    engine, started = sys.modules["torch"].autograd.Variable._execution_engine, list[Started]()

    @guarded
    def start() -> None:
        book.reductions.begin_wait()
        if book.timer.is_on:
            started.extend(filter(None, [book.timer.start(series)]))

    hook = node.register_prehook(guarded(lambda gradients: engine.queue_callback(start)))

    def stop(has_returned: bool) -> None:
        hook.remove()
        if started and has_returned:
            book.timer.stop(started[0])

    return stop


INTEGRATION = Integration(
    "torch.ledger.native",
    {
        "torch.distributed": _attach_distributed,
        "torch.autograd": _attach_autograd,
        "torch.nn.parallel.distributed": _attach_ddp,
    },
)
