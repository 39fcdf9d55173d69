"""Times each embedding kernel, its backward pass and the all-to-alls, at the compared steps."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from distlog.events import lookup_times as terms
from distlog.events.lookup_times import Kernels, LookupTimes
from distlog.events.sharding import Sharding
from distlog.integrations.torch import backward, device_time, module_calls, readback
from distlog.integrations.torch.tensors import leaves
from distlog.integrations.torchrec.spans import Spans, SpanStart
from distlog.keeping import never_free
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe
from distlog.recording.recorder import active
from distlog.recording.torch_versions import is_autograd_compiled

_MAX_OPEN_STEPS = 40  # a host may be this far ahead, or its GPU may be stuck
# FBGEMM may reshape or cast a kernel's output. A longer walk through the graph is not safe.
_MAX_NODES_AFTER_A_KERNEL = 3
_ID_WAITS = ("KJTListAwaitable", "KJTListSplitsAwaitable", "FusedKJTListSplitsAwaitable")


class _Step(Spans):
    def __init__(self, number: int | None, call: int) -> None:
        super().__init__()
        self.number, self.call = number, call


class _Rank:
    def __init__(self) -> None:
        self.open: dict[int, _Step] = {}  # by the count of steps
        self.kernels: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.senders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.next_kernel = self.call = 0
        self.device: Any = None  # of the module that was sharded last


class _Waiting(threading.local):
    began: tuple[_Step, SpanStart | None] | None = None


_rank, _waiting = _Rank(), _Waiting()
_observe = functools.partial(module_calls.observe, only_compared=True)
_subscribe = functools.partial(subscribe, only_compared=True)


@guarded
def follow(sharded: Any, event: Sharding) -> None:
    device = sys.modules["torch"].device(getattr(sharded, "_device", None) or "cpu")
    is_for_inference = "Quant" in event.sharder.name
    if INTEGRATION.is_disabled or is_for_inference or device.type not in ("cpu", "cuda"):
        return
    if _rank.device is None:
        active().steps.before_step.append(_record_past_steps)
    _rank.device, _rank.call = device, event.call
    first = _rank.next_kernel
    tables: list[list[str]] = []
    for module in sharded.modules():
        for kernel in _kernels(module):
            if kernel not in _rank.kernels:
                _observe(kernel, functools.partial(_see_lookup, device))
            _rank.kernels[kernel] = first + len(tables)
            tables.append([table.name for table in kernel._config.embedding_tables])
        for sender in vars(module).get("_output_dists", ()):
            if sender not in _rank.senders:
                _observe(sender, functools.partial(_see_sending, device))
                _rank.senders.add(sender)
    _rank.next_kernel += len(tables)
    active().emit(Kernels(call=event.call, module=event.module, first=first, tables=tables))


def _kernels(module: Any) -> list[Any]:
    found: list[Any] = []
    for lookup in vars(module).get("_lookups", ()):
        while type(lookup).__name__ == "DistributedDataParallel":
            lookup = lookup.module
        found += getattr(lookup, "_emb_modules", ())
    return found


def _timed_step() -> _Step | None:
    steps = active().steps
    # The first step also sets things up.
    if not steps.compared or steps.count < 2 or not sys.modules["torch"].is_grad_enabled():
        return None
    if steps.count not in _rank.open and len(_rank.open) < _MAX_OPEN_STEPS:
        _rank.open[steps.count] = _Step(steps.number, _rank.call)
    return _rank.open.get(steps.count)


def _see_lookup(device: Any, kernel: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    if not ((step := _timed_step()) and kernel.training and kernel in _rank.kernels):
        return None
    number, start = _rank.kernels[kernel], step.start(device)
    if not start:
        return None

    def after(output: Any) -> None:
        step.stop((number, terms.FORWARD), start)
        step.time_backward((number, terms.BACKWARD), _kernel_node(output), device)

    return after


def _kernel_node(output: Any) -> Any:
    """Returns the node that runs the kernel's backward pass, and with it the fused optimizer."""
    node = _node(output)
    for _ in range(_MAX_NODES_AFTER_A_KERNEL):
        is_of_torch = node is not None and node.name().endswith(("Backward0", "Backward1"))
        if not (is_of_torch and len(node.next_functions) == 1):
            break
        node = node.next_functions[0][0]
    return node


def _node(tensor: Any) -> Any:
    with leaves.unseen():
        return getattr(tensor, "grad_fn", None)


def _see_sending(device: Any, sender: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    if not (step := _timed_step()):
        return None
    start = step.start(device)
    return lambda output: step.stop(terms.FORWARD_EXCHANGE, start)


def _begin_wait(*args: Any, **kwargs: Any) -> None:
    step = _timed_step() if _rank.device else None
    _waiting.began = (step, step.start(_rank.device)) if step else None


def _end_wait(name: Hashable) -> _Step | None:
    if not (began := _waiting.began):
        return None
    _waiting.began = None
    step, start = began
    step.stop(name, start)
    return step if start else None


def _end_wait_for_embeddings(output: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    if step := _end_wait(terms.FORWARD_EXCHANGE):
        # Going backward, the wait's node sends the gradients and the request's node waits for them.
        for tensor in (output, request.dummy_tensor):
            step.time_backward(terms.BACKWARD_EXCHANGE, _node(tensor), _rank.device)


def _begin_wait_for_ids(*args: Any, **kwargs: Any) -> None:
    """A GPU's pipeline exchanges the next batch's ids on a side stream, which delays no step."""
    _waiting.began, device = None, _rank.device
    if not (device and active().steps.compared):
        return
    if device.type == "cpu" or device_time.is_compute_stream_current(device):
        _begin_wait()


def _end_wait_for_ids(*args: Any, **kwargs: Any) -> None:
    _end_wait(terms.ID_EXCHANGE)


def _avoid_compiled_autograd(this_pass: backward.Pass) -> None:
    """Compiled autograd would trace the hooks, so its steps are left out."""
    if _rank.open and is_autograd_compiled():
        for step in _rank.open.values():
            step.is_whole = False
            step.remove_hooks()


def _record_past_steps() -> None:
    """A step stays open during the next, in which some pipelines run its backward pass."""
    if _rank.open:
        _record_steps_before(active().steps.count)


@guarded
def _record_steps_before(count: int) -> None:
    if any(step.unread for step in _rank.open.values()) and not module_calls.is_tracing():
        readback.drain()
    for past in [c for c, step in _rank.open.items() if c < count and not step.unread]:
        _record(_rank.open.pop(past))


def _record(step: _Step) -> None:
    step.remove_hooks()
    if not (step.is_whole and step.ms):
        return
    ms = {name: round(value, 3) for name, value in step.ms.items()}
    numbers = sorted({name[0] for name in ms if name not in terms.EXCHANGES})
    kernels = [
        (number, ms.get((number, terms.FORWARD), 0), ms.get((number, terms.BACKWARD), 0))
        for number in numbers
    ]
    exchanges = {term: ms.get(term, 0) for term in terms.EXCHANGES}
    times = LookupTimes(call=step.call, kernels_ms=kernels, exchanges_ms=exchanges)
    active().observe(times, step.number)


@guarded
def _finish() -> None:
    """Records the last steps that are complete. A GPU is not asked again: it may be stuck."""
    for count, step in list(_rank.open.items()):
        if count < active().steps.count and not step.unread:
            _record(_rank.open.pop(count))


def _forget() -> None:
    """Freeing an event calls CUDA, which aborts a forked child."""
    global _rank
    never_free(_rank)
    _rank = _Rank()


def _attach_requests(module: Any) -> None:
    _subscribe(module.Request, "_wait_impl", _begin_wait, _end_wait_for_embeddings)
    active().on_finish.append(_finish)
    active().on_fork.append(_forget)
    backward.before.append(_avoid_compiled_autograd)


def _attach_id_waits(module: Any) -> None:
    for name in _ID_WAITS:
        _subscribe(getattr(module, name), "_wait_impl", _begin_wait_for_ids, _end_wait_for_ids)


INTEGRATION = Integration(
    "torchrec.lookup_times",
    {
        "torchrec.distributed.comm_ops": _attach_requests,
        "torchrec.distributed.embedding_sharding": _attach_id_waits,
    },
)
