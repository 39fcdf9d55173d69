"""Says whose calls they are when C++ issues them for DDP. Their count is the sequence number's.

DDP allows one communication hook, and that is the user's.
"""

import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from distlog.events.collectives import DDP_REDUCTION, UNKNOWN_OP
from distlog.events.timing import COMMUNICATION, COMPUTE
from distlog.integrations.torch import backward
from distlog.integrations.torch.ledger import book as books
from distlog.integrations.torch.ledger import operations
from distlog.integrations.torch.ledger.book import Book
from distlog.integrations.torch.ledger.groups import Series
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Unbound, Wrapper, subscribe, transparent, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import never_compile

Leave = Callable[[bool], None]  # is told whether the call returned


class _Replica:
    """A DDP model, and the series in which it reduces its gradients."""

    def __init__(self, ddp: Any, series: Series) -> None:
        self.ddp, self.series = weakref.ref(ddp), series
        self.work_seconds: float | None = None  # of its timed backward passes, before their wait


_replicas: list[_Replica] = []


def _attach_distributed(dist: Any) -> None:
    if not dist.is_available():
        return
    never_compile(Unbound.__call__, nor_callees=False)
    checking = _issuing(UNKNOWN_OP, "DDP's check of the parameters")
    wrap(dist, "_verify_params_across_processes", _around(checking))
    wrap(dist, "_broadcast_coalesced", _around(_issuing("broadcast", "DDP's broadcast of weights")))


def _attach_ddp(module: Any) -> None:
    subscribe(module.DistributedDataParallel, "_ddp_init_helper", after=_remember)
    active().on_fork.append(_replicas.clear)  # their series are in the parent's book


def _around(enter: Callable[..., Leave | None]) -> Wrapper:
    safely = guarded(enter)

    def wrapper(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (books.process.book and (leave := safely(books.process.book, *args))):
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
    """Returns the series of a call from C++, and notes its device."""
    series = None if tensor is None else book.counted(group, tensor)
    if series:
        series.device = tensor.device
    return series


def _issuing(op: str, issuer: str) -> Callable[..., Leave | None]:
    def enter(book: Book, group: Any = None, tensors: Any = None, *rest: Any) -> Leave | None:
        if not (series := _series(book, group, operations.first(tensors))):
            return None
        book.enter_native_code(series, book.sites.number(series, op, None, None, issuer), 1)
        outer = book.enter_wait(series)

        def leave(has_returned: bool) -> None:
            book.core.leave(outer)
            book.leave_native_code(series, has_returned)

        return leave

    return enter


def _remember(result: object, ddp: Any, parameters: Any = None, *args: Any, **kwargs: Any) -> None:
    book = books.process.book
    if book and (series := _series(book, ddp.process_group, operations.first(parameters))):
        _replicas[:] = [replica for replica in _replicas if replica.ddp() is not None]
        _replicas.append(_Replica(ddp, series))


def _enter_backward(this_pass: backward.Pass) -> None:
    if not (book := books.process.book):
        return
    due = []
    for replica in _replicas:
        series = replica.series
        # DDP sets this in a forward pass whose gradients it is going to reduce.
        if series.issuer is None and getattr(replica.ddp(), "require_forward_param_sync", False):
            site = book.sites.number(series, "all_reduce", None, None, DDP_REDUCTION)
            book.enter_native_code(series, site, 0)
            due.append(replica)
    if due:
        reduction = _Reduction(book, due)
        this_pass.endings.append(reduction.end)
        if book.timeline.is_timed:
            this_pass.at_start(reduction.await_wait)


class _Reduction:
    """One backward pass that reduces gradients: its own work, and then its wait for the others.

    Seeing where the wait begins takes two hooks, so only timed steps have them. Any other pass on
    the host is taken to work as long as the last ones that were seen.
    """

    def __init__(self, book: Book, replicas: list[_Replica]) -> None:
        self._book, self._replicas = book, replicas
        self._began = perf_counter()
        self._outer: int | None = None

    def await_wait(self) -> None:
        """DDP waits in a callback at the end of the pass. One that is queued now runs before it."""
        sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(self._enter_wait)

    @guarded
    def _enter_wait(self) -> None:
        first, worked = self._replicas[0], perf_counter() - self._began
        first.work_seconds = (worked + (first.work_seconds or worked)) / 2
        self._outer = self._book.core.enter_wait(first.series.event.number, True)

    def end(self, has_returned: bool) -> None:
        core, first = self._book.core, self._replicas[0]
        if self._outer is not None:
            core.leave(self._outer)
        elif first.work_seconds is not None and core.part == COMPUTE and not first.series.enqueues:
            waited = max(perf_counter() - self._began - first.work_seconds, 0)
            core.move(waited, COMPUTE, COMMUNICATION)
        for replica in self._replicas:
            self._book.leave_native_code(replica.series, has_returned)


INTEGRATION = Integration(
    "torch.ledger.native",
    {
        "torch.distributed": _attach_distributed,
        "torch.autograd": lambda module: backward.before.append(_enter_backward),
        "torch.nn.parallel.distributed": _attach_ddp,
    },
)
