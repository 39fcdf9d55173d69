"""Reads small result tensors with no device sync: from a GPU, once their copy has arrived."""

import collections
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from distlog.interruptions import pass_on
from distlog.keeping import never_free
from distlog.recording.guard import guarded
from distlog.recording.recorder import active

_pending: collections.deque[tuple[Any, Any, Any, Callable[[Any], None]]] = collections.deque()
_FLUSH_SECONDS = 0.5


@functools.cache
def _prepare() -> None:
    """Once, when the first copy from a GPU begins."""
    active().on_finish.append(_flush)
    os.register_at_fork(after_in_child=_abandon)


def _abandon() -> None:
    """Freeing pinned memory or an event calls CUDA, which aborts a forked child."""
    if _pending:
        never_free(list(_pending))
        _pending.clear()


def later(tensor: Any, use: Callable[[Any], None]) -> None:
    """Calls `use(tensor.tolist())`: now for a CPU tensor, else at a later `drain`."""
    copy_later(tensor, lambda copy: use(copy.tolist()))


def copy_later(tensor: Any, use: Callable[[Any], None]) -> None:
    if tensor.is_cpu:
        use(tensor)
    elif tensor.is_cuda:
        _prepare()
        cuda = sys.modules["torch"].cuda
        copy, arrived = tensor.to("cpu", non_blocking=True), cuda.Event()
        stream = cuda.current_stream(tensor.device)
        arrived.record(stream)
        _pending.append((copy, arrived, stream, use))
        drain()


def drain() -> None:
    while _pending and _pending[0][1].query():
        copy, _, stream, use = _pending.popleft()
        with sys.modules["torch"].cuda.stream(stream):  # `use` may go on with that stream's tensors
            use(copy)


@guarded
def _flush() -> None:
    deadline = time.monotonic() + _FLUSH_SECONDS  # a hung GPU must not hold up the exit
    while _pending and time.monotonic() < deadline:
        try:
            drain()
        except RuntimeError as error:  # the job's own CUDA error
            pass_on(error)
            _pending.clear()
        time.sleep(0.001)


def to_device(values: list[int], like: Any) -> Any:
    """A copy from pageable memory would wait for the device."""
    tensor = sys.modules["torch"].tensor(values, dtype=sys.modules["torch"].int64, device="cpu")
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor
