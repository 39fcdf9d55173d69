"""Enters the collectives, sends and receives that Python makes into the ledger.

The methods of ProcessGroup are wrapped, and not the functions of torch.distributed: Dynamo knows
those by identity, scripts import them by name, and TorchRec goes past them.

torch's own collectives and waits get wrappers in C, which leave an odd call to their twins here.
A backend that is written in Python gets only the twins, since pybind11 takes nothing built in for
an override.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from distlog.integrations.process.stacks import owner_of
from distlog.integrations.torch.ledger import book as books
from distlog.integrations.torch.ledger import creations, functional, operations, sites
from distlog.integrations.torch.ledger.book import Book
from distlog.integrations.torch.ledger.groups import Series, sequence_number
from distlog.integrations.torch.ledger.operations import Operation
from distlog.integrations.torch.ledger.patterns import PatternLog
from distlog.integrations.torch.ledger.sites import Sites
from distlog.interruptions import pass_on
from distlog.recording.guard import guarded, survive
from distlog.recording.hot import compiled
from distlog.recording.integration import Integration
from distlog.recording.patching import (
    Wrapper,
    after,
    before,
    transparent,
    wrap_family,
)
from distlog.recording.torch_versions import never_compile
from distlog.store.ring import ISSUED, RETURNED, WAITING

Entered = tuple[Series, int]  # and the call's serial number
Enter = Callable[[Book, Any, tuple[Any, ...]], Entered | None]
_TRANSFERS = ("send", "recv", "recv_anysource")
_MAX_TAG = 2**31 - 1  # torch refuses a larger one


def _attach(c10d: Any) -> None:
    books.install()
    wrappers = {name: recording_of(operation) for name, operation in operations.BY_METHOD.items()}
    for name in _TRANSFERS:
        wrappers[name] = _uncounted(_recording(functools.partial(_enter_transfer, name)))
    wrappers["monitored_barrier"] = _uncounted(recording_of(operations.MONITORED_BARRIER))
    wrappers["_start_coalescing"], wrappers["_end_coalescing"] = (
        before(_hold),
        after(_release_after),
    )
    for name, wrapper in wrappers.items():
        if hasattr(c10d.ProcessGroup, name):
            _wrap_virtual(c10d.ProcessGroup, name, wrapper)
    _wrap_virtual(c10d.Work, "wait", recording_wait)
    if compiled.extension:
        _put_c_in_front(c10d)
    creations.attach(c10d)
    if c10d.is_initialized():
        books.opened()


def _wrap_virtual(cls: type, name: str, wrapper: Wrapper) -> None:
    """Wraps the method, and its overrides in backends that are written in Python."""

    def named(original: Any) -> Any:
        # pybind11 takes a wrapper for an override, and calls it again for ever, unless the calling
        # frame has the method's name.
        method = transparent(wrapper(original))
        method.__code__ = method.__code__.replace(co_name=name)
        return never_compile(method)

    wrap_family(cls, name, named)


def _put_c_in_front(c10d: Any) -> None:
    methods: list[tuple[type, str, Operation | None]] = [(c10d.Work, "wait", None)]
    methods += [
        (c10d.ProcessGroup, name, operation)
        for name, operation in operations.BY_METHOD.items()
        if operation is not operations.BARRIER
    ]
    for cls, name, operation in methods:
        twin: Any = vars(cls).get(name)
        target = inspect.unwrap(twin)
        if target is not twin and inspect.isbuiltin(getattr(target, "__func__", target)):
            setattr(cls, name, in_c(twin.__wrapped__, twin, operation))
    # A wrapper in C has no frame that would keep Dynamo out of what it calls.
    of_book = Book.enter_wait, Book.issuer_of, Sites.number, PatternLog.limit, sequence_number
    for callee in (*of_book, type(owner_of).__missing__, _survive):
        never_compile(callee)


def in_c(original: Any, twin: Any, operation: Operation | None) -> Any:
    """Returns a method that does what `twin` does. With no operation, it is a wait."""
    assert compiled.extension
    fields = original, twin, books.process, _survive, books.waiting_threads, sites.OWNERS, operation
    method = compiled.extension.wrap(original.__name__, original.__doc__ or "", fields)
    method.__func__.__module__ = original.__module__
    return method


def _survive(raised: Exception) -> None:
    try:
        raise raised
    except Exception as error:
        survive(error, "recording a collective")


def recording_of(operation: Operation) -> Wrapper:
    return _recording(functools.partial(_enter_collective, operation))


def _recording(enter: Enter) -> Wrapper:
    def wrapper(original: Any) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            book, entered = books.process.book, None
            try:
                if book is not None:
                    given = (*args, *kwargs.values()) if kwargs else args
                    entered = enter(book, self, given)
            except Exception as error:
                survive(error, "recording a collective")
            if book is None or entered is None:
                return original(self, *args, **kwargs)
            series, serial = entered
            # NCCL runs a call with no handle on the current stream, which is then the wait.
            outer = book.enter_wait(series) if book.timeline.is_timed else None
            try:
                work = original(self, *args, **kwargs)
            finally:
                book.core.leave(outer)
            if work is None:
                book.core.mark(serial, RETURNED)
                return None
            book.core.mark(serial, ISSUED)
            try:
                held = weakref.ref(work, MethodType(book.forget, id(work)))
                book.handles[id(work)] = series, serial, held
            except TypeError as error:  # a backend in Python may return what is no handle
                pass_on(error)
            return work

        return call

    return wrapper


def recording_wait(original: Any) -> Any:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        book = books.process.book
        if book is None or not (call := book.handles.get(id(self))):
            return original(self, *args, **kwargs)
        series, serial, _ = call
        book.core.mark(serial, WAITING)
        outer = book.enter_wait(series)
        try:
            result = original(self, *args, **kwargs)
        finally:
            book.core.leave(outer)
        book.handles.pop(id(self), None)  # only now, as a wait that timed out may be tried again
        book.core.mark(serial, RETURNED)
        return result

    return wait


def _enter_collective(
    operation: Operation, book: Book, group: Any, args: tuple[Any, ...]
) -> Entered | None:
    if not (of_group := book.series_of(group)):
        return None
    name, root_at = operation.name, operation.root_at
    try:
        tensor, values, received = operations.measure(operation, args)
        root = None if root_at is None else getattr(args[root_at], "rootRank", args[root_at])
        shape = () if tensor is None else tensor.shape
    except (AttributeError, IndexError, RuntimeError) as error:  # torch will say what is wrong
        pass_on(error)
        tensor, values, received, root, shape = None, -1, -1, None, ()
    series = of_group[0] if len(of_group) == 1 else _of_device(of_group, operation, tensor, args)
    site = book.sites.number(series, name, tensor, root if type(root) is int else None)
    return series, book.enter(series, site, shape, values, received)


def _of_device(of_group: list[Series], op: Operation | None, tensor: Any, args: Any) -> Series:
    """Chooses between a group's backend for the host and its backend for the device."""
    if op is not operations.BARRIER:
        return of_group[0] if tensor is None or tensor.is_cpu else of_group[-1]
    device = getattr(args[0], "device", None) if args else None
    return of_group[0] if device is not None and device.type == "cpu" else of_group[-1]


def _enter_transfer(name: str, book: Book, group: Any, args: tuple[Any, ...]) -> Entered | None:
    of_group, tensor = book.series_of(group), operations.first(args[0]) if args else None
    if not of_group or not isinstance(tensor, sys.modules["torch"].Tensor):
        return None
    series = _of_device(of_group, None, tensor, args)
    me, peer = series.ranks[group.rank()], None
    if name != "recv_anysource":
        if len(args) < 2 or args[1] not in range(len(series.ranks)):  # torch will say so
            return None
        peer = series.ranks[args[1]]
    sender, receiver = (me, peer) if name == "send" and peer is not None else (peer, me)
    pair = book.groups.pair(series, sender, receiver)
    pair.is_batching = series.holds > 1  # one is this call's, and another is a coalescing's
    site = book.sites.number(pair, name[:4], tensor, None)
    tag = args[2] if len(args) > 2 and type(args[2]) is int else 0
    if 0 < tag <= _MAX_TAG and not pair.enqueues:  # gloo matches by tag, and NCCL ignores it
        return pair, book.enter(pair, site, tensor.shape, -1, tag)
    return pair, book.enter(pair, site, tensor.shape, tensor.numel() * tensor.element_size())


def _uncounted(recording: Wrapper) -> Wrapper:
    """Wraps a call that moves a backend's sequence number by other amounts on other ranks."""

    def wrapper(original: Any) -> Any:
        recorded = transparent(recording(original))
        hold, release = guarded(_hold), guarded(_release_after)

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            hold(self)
            try:
                return recorded(self, *args, **kwargs)
            finally:
                release(None, self)

        return call

    return wrapper


def _hold(group: Any, *args: Any, **kwargs: Any) -> None:
    if book := books.process.book:
        for series in book.series_of(group):
            book.catch_up(series)
            series.hold()


def _release_after(result: object, group: Any, *args: Any, **kwargs: Any) -> None:
    if book := books.process.book:
        for series in book.series_of(group):
            series.release()


INTEGRATION = Integration(
    "torch.ledger.calls",
    {
        "torch.distributed.distributed_c10d": _attach,
        "torch.distributed._functional_collectives": functional.attach,
    },
)
