"""The one queue of CUDA events. It reads small tensors and times from a GPU with no sync.

The copy of a dense tensor launches no kernel and takes no memory on the GPU. It is made in the
stream's order, so it holds the values as they are now, even if the job goes on to change them.
"""

import collections
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from distlog.integrations.torch.tensors import leaves
from distlog.interruptions import ignoring
from distlog.keeping import never_free
from distlog.recording.guard import guarded
from distlog.recording.recorder import active

Use = Callable[[Any], None]
_EXIT_SECONDS = 0.5  # for the job's last steps to end; a hung GPU must not hold up the exit


class _Pending(NamedTuple):
    arrived: Any  # a CUDA event
    use: Callable[[], None]  # it holds what must live until then


_pending: collections.deque[_Pending] = collections.deque()
_streams: set[Any] = set()  # those that copies were made on
_draining = threading.Lock()
_has_given_up = threading.Event()  # on waiting for the GPUs at the exit


@functools.cache
def _prepare() -> None:
    """Runs once, when the first event is queued."""
    active().on_finish.append(_flush)
    active().on_fork.append(_abandon)


def _abandon() -> None:
    """Freeing pinned memory or an event calls CUDA, which aborts a forked child."""
    never_free(list(_pending))
    _pending.clear()
    _streams.clear()


def later(tensor: Any, use: Use) -> None:
    """Calls `use(tensor.tolist())`: now for a CPU tensor, else at a later `drain`."""
    on_host(tensor, lambda copy: use(copy.tolist()))


def all_on_host(tensors: list[Any], use: Callable[[list[Any]], None]) -> None:
    """Calls `use` once, with the copies of all the tensors, and holds none of them meanwhile."""
    copies: dict[int, Any] = {}
    count = len(tensors)

    def collect(place: int, copy: Any) -> None:
        copies[place] = copy
        if len(copies) == count:
            use([copies[place] for place in range(count)])

    for place, tensor in enumerate(tensors):
        on_host(tensor, functools.partial(collect, place))


def on_host(tensor: Any, use: Use) -> None:
    """Calls `use` with the tensor on the host. `use` must touch no GPU, which may hang by then.

    Call this inside `leaves.unseen()`.
    """
    if tensor.is_cpu:
        use(tensor)
    elif tensor.is_cuda:
        cuda = sys.modules["torch"].cuda
        copy, stream = tensor.to("cpu", non_blocking=True), cuda.current_stream(tensor.device)
        arrived = cuda.Event()
        arrived.record(stream)
        _streams.add(stream)
        after(arrived, functools.partial(use, copy))
        drain()


def after(event: Any, use: Callable[[], None]) -> None:
    """Calls `use` at a `drain` that finds that the event has happened."""
    _prepare()
    _pending.append(_Pending(event, use))


def drain() -> None:
    """Uses what has arrived, in order."""
    # Not blocking: another thread is at it, or this one is, and was called back by a `use`.
    if not _pending or not _draining.acquire(blocking=False):
        return
    try:
        while _pending and _pending[0].arrived.query():
            _use(_pending.popleft())
    finally:
        _draining.release()


def _use(pending: _Pending) -> None:
    with leaves.unseen():
        pending.use()


def is_idle_at_exit() -> bool:
    """Says whether the GPUs have done all their work. Only then may the exit give them more."""
    deadline = time.monotonic() + (0 if _has_given_up.is_set() else _EXIT_SECONDS)
    with ignoring(RuntimeError):  # the job's own CUDA error
        while not (is_idle := all(stream.query() for stream in list(_streams))):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.001)
        if not is_idle:
            _has_given_up.set()
        return is_idle
    return False


@guarded
def _flush() -> None:
    with ignoring(RuntimeError):  # the job's own CUDA error
        if _pending and not _draining.locked() and is_idle_at_exit():
            drain()
    # The GPU may be stuck, and freeing pinned memory would add an event to its stream.
    left = list(_pending)
    never_free(left)
    _pending.clear()
    with ignoring(RuntimeError):
        for pending in left:
            if pending.arrived.query():
                _use(pending)


def to_device(values: list[int], like: Any) -> Any:
    """A copy from pageable memory would wait for the device."""
    tensor = sys.modules["torch"].tensor(values, dtype=sys.modules["torch"].int64, device="cpu")
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor
