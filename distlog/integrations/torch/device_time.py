"""Divides the timed steps by a GPU's compute stream, since the host only enqueues the work.

A CUDA event on that stream marks each change of part. Between two marks the stream did what the
host had enqueued in that part, or stood idle for it. So communication counts where the stream
waited for it: in a collective of its own, or for an event of a stream that has collectives.
"""

import functools
import itertools
import sys
from typing import Any, NamedTuple

from distlog.events.timing import COMPUTE, DEVICE, OTHER
from distlog.integrations.torch import backward, module_calls, readback
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.hot.core import Lap
from distlog.recording.integration import Integration
from distlog.recording.patching import between_graphs, wrap
from distlog.recording.recorder import active
from distlog.recording.time_tally import TimedStep
from distlog.recording.torch_versions import never_compile
from distlog.store.progress import FORWARD

_MAX_MARKS = 1200  # a step with more is left out
_MAX_UNREAD_STEPS = 40  # a host may be this far ahead, or its GPU may be stuck
_MAX_KNOWN_EVENTS = 4096


class _Mark(NamedTuple):
    part: int  # that ended
    group: int | None  # that was waited for in it
    phase: int
    event: Any


class ComputeStream:
    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.is_known = False  # until a backward pass has shown it, it is the default stream
        self.groups_by_stream: dict[int, int] = {}  # the other streams that have had collectives
        self.groups_by_event: dict[int, int] = {}  # by the id of an event of one of those
        self._marks: list[_Mark] = []
        self._unread_steps = 0

    @guarded
    def end_step(self, step: TimedStep | None, is_next_timed: bool) -> None:
        if not (is_next_timed or self._marks or self._unread_steps):
            return
        core, marks, self._marks = active().core, self._marks, []
        if core.on_switch and step is not None:
            self._unread_steps += 1
            readback.after(marks[-1].event, functools.partial(self._read, step, marks))
        if not core.on_switch:  # events went unseen, and may have the ids of these
            self.groups_by_event.clear()
        core.on_switch = None
        if not module_calls.is_tracing():
            readback.drain()
            if is_next_timed and self._unread_steps < _MAX_UNREAD_STEPS:
                core.on_switch = self._mark
                self._mark(OTHER, None)

    def follow(self, stream: Any) -> None:
        if stream != self.stream:
            self.stream, active().core.on_switch = stream, None  # this step is left out
        self.is_known = True

    @guarded
    def _mark(self, part: int, group: int | None) -> None:
        core = active().core
        core.on_switch = None  # unless the mark is made, this step is left out
        if len(self._marks) < _MAX_MARKS and not module_calls.is_tracing():
            event = sys.modules["torch"].cuda.Event(enable_timing=True)
            event.record(self.stream)
            self._marks.append(_Mark(part, group, core.phase, event))
            core.on_switch = self._mark

    def _read(self, step: TimedStep, marks: list[_Mark]) -> None:
        self._unread_steps -= 1
        lap = Lap()
        for start, end in itertools.pairwise(marks):
            seconds = start.event.elapsed_time(end.event) / 1000
            lap.parts[end.part] += seconds
            if end.part == COMPUTE and end.phase == FORWARD:
                lap.forward += seconds
            if end.group is not None:
                lap.waits[end.group] += seconds
        tally = active().timeline.tally
        tally.add_device_step(step.number, lap.parts)
        tally.add_waits(step, DEVICE, sum(lap.parts), lap)


def _compute_stream() -> ComputeStream | None:
    return active().timeline.device  # type: ignore[return-value]


def _start(device: Any) -> ComputeStream:
    """`device` is a tensor's, since the current device may have no context yet."""
    if not (found := _compute_stream()):
        found = ComputeStream(sys.modules["torch"].cuda.default_stream(device))
        active().timeline.device = found
    return found


def is_compute_stream_current(device: Any) -> bool:
    found, cuda = _compute_stream(), sys.modules["torch"].cuda
    return bool(found and found.is_known and found.stream == cuda.current_stream(device))


@guarded
def is_on_side_stream(device: Any, group: int) -> bool:
    """Says whether a collective is made beside the compute stream, and remembers where."""
    cuda = sys.modules["torch"].cuda
    is_on_gpu = device and device.type == "cuda" and cuda.is_initialized()
    if not is_on_gpu or INTEGRATION.is_disabled:
        return False
    found, current = _start(device), cuda.current_stream(device)
    if is_beside := bool(current != found.stream):
        found.groups_by_stream[current.cuda_stream] = group
    return is_beside


def _find_stream(losses: Any) -> None:
    """A backward pass begins on the stream that computed its loss."""
    if not (losses and active().steps.sampled):
        return
    with leaves.unseen():
        device = losses[0].device if getattr(losses[0], "is_cuda", False) else None
    # A fake tensor, with which a script estimates its memory, names a GPU that it does not use.
    if device and not hasattr(losses[0], "fake_mode"):
        found, cuda = _start(device), sys.modules["torch"].cuda
        backward.at_start(lambda: found.follow(cuda.current_stream(device)))


@guarded
def _note_record(event: Any, stream: Any = None, *args: Any, **kwargs: Any) -> None:
    found = _compute_stream()
    if found and found.groups_by_stream:
        stream = stream or sys.modules["torch"].cuda.current_stream()
        if len(found.groups_by_event) > _MAX_KNOWN_EVENTS:
            found.groups_by_event.clear()
        group = found.groups_by_stream.get(getattr(stream, "cuda_stream", -1))
        if group is None:
            found.groups_by_event.pop(id(event), None)
        else:
            found.groups_by_event[id(event)] = group


@guarded
def _enter_wait(event: Any, stream: Any = None, *args: Any, **kwargs: Any) -> int | None:
    found, core = _compute_stream(), active().core
    if not (found and core.on_switch and id(event) in found.groups_by_event):
        return None
    if (stream or sys.modules["torch"].cuda.current_stream()) != found.stream:
        return None
    return core.enter_wait(found.groups_by_event[id(event)], module_calls.in_backward())


def _wrap_record(original: Any) -> Any:
    """FSDP records hundreds of events in a step, so only a step that is being divided looks."""
    torch = sys.modules["torch"]  # half imported

    def record(*args: Any, **kwargs: Any) -> Any:
        if active().core.on_switch and not torch.compiler.is_compiling():
            _note_record(*args, **kwargs)
        return original(*args, **kwargs)

    never_compile(_note_record)
    return between_graphs(record)


def _wrap_wait(original: Any) -> Any:
    torch = sys.modules["torch"]  # half imported

    def wait(*args: Any, **kwargs: Any) -> Any:
        if not active().core.on_switch or torch.compiler.is_compiling():
            return original(*args, **kwargs)
        outer = _enter_wait(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            active().core.leave(outer)

    never_compile(_enter_wait)
    return between_graphs(wait)


def _attach_streams(module: Any) -> None:
    """A stream's `wait_stream`, `wait_event` and `record_event` all end in these two."""
    never_compile(ComputeStream._mark)  # the core in C has no frame that would keep Dynamo out
    wrap(module.Event, "record", _wrap_record)
    wrap(module.Event, "wait", _wrap_wait)


INTEGRATION = Integration(
    "torch.device_time",
    {
        "torch.autograd": lambda module: backward.before.append(_find_stream),
        "torch.cuda.streams": _attach_streams,
    },
)
