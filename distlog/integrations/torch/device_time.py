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
from distlog.recording.guard import guarded, survive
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

StreamId = tuple[int, int]  # its number and its device's
_methods: list[tuple[type, str, Any, Any]] = []  # of Event, without and with their wrappers


class _Mark(NamedTuple):
    part: int  # that ended
    group: int | None  # that was waited for in it
    phase: int
    event: Any


class ComputeStream:
    def __init__(self, stream: Any) -> None:
        self.stream, self.id = stream, _id_of(stream)
        self.is_known = False  # until a backward pass has shown it, it is the default stream
        self.groups_by_stream: dict[StreamId, int] = {}  # the other streams that had collectives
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
        _see_events(bool(core.on_switch))

    def follow(self, stream: Any) -> None:
        if stream != self.stream:
            self.stream, self.id = stream, _id_of(stream)
            active().core.on_switch = None  # this step is left out
        self.is_known = True

    @guarded
    def _mark(self, part: int, group: int | None) -> None:
        core, torch = active().core, sys.modules["torch"]
        core.on_switch = None  # unless the mark is made, this step is left out
        is_traced = torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
        if len(self._marks) < _MAX_MARKS and not is_traced:
            event = torch.cuda.Event(enable_timing=True)
            torch.cuda.Event.__base__.record(event, self.stream)  # past the wrapper below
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


def _id_of(stream: Any, device_index: int | None = None) -> StreamId:
    """None is the current stream, for which `cuda.current_stream` takes ten times as long."""
    if stream is not None:
        return getattr(stream, "stream_id", -1), getattr(stream, "device_index", -1)
    native = sys.modules["torch"]._C
    index = native._cuda_getDevice() if device_index is None else device_index
    return native._cuda_getCurrentStream(index)[:2]


def _compute_stream() -> ComputeStream | None:
    return active().timeline.device  # type: ignore[return-value]


def _start(device: Any) -> ComputeStream:
    """`device` is a tensor's, since the current device may have no context yet."""
    if not (found := _compute_stream()):
        found = ComputeStream(sys.modules["torch"].cuda.default_stream(device))
        active().timeline.device = found
    return found


def is_compute_stream_current(device: Any) -> bool:
    found = _compute_stream()
    return bool(found and found.is_known and found.id == _id_of(None, device.index))


@guarded
def is_on_side_stream(device: Any, group: int) -> bool:
    """Says whether a collective is made beside the compute stream, and remembers where."""
    if not (device and device.type == "cuda"):
        return False
    if not (found := _compute_stream()):
        if INTEGRATION.is_disabled or not sys.modules["torch"].cuda.is_initialized():
            return False
        found = _start(device)
    current = _id_of(None, device.index)
    if is_beside := current != found.id:
        found.groups_by_stream[current] = group
    return is_beside


def _find_stream(this_pass: backward.Pass) -> None:
    """A backward pass begins on the stream that computed its loss."""
    if not (losses := this_pass.tensors):
        return
    with leaves.unseen():
        device = losses[0].device if getattr(losses[0], "is_cuda", False) else None
    # A fake tensor, with which a script estimates its memory, names a GPU that it does not use.
    if device and not hasattr(losses[0], "fake_mode"):
        found, cuda = _start(device), sys.modules["torch"].cuda
        this_pass.at_start(lambda: found.follow(cuda.current_stream(device)))


def _wrap_record(original: Any) -> Any:
    torch, recorder = sys.modules["torch"], active()  # torch is half imported

    def record(event: Any, *args: Any, **kwargs: Any) -> Any:
        found: Any = recorder.timeline.device
        if recorder.core.on_switch and found.groups_by_stream and not torch.compiler.is_compiling():
            _note_record(found, event, *args, **kwargs)
        return original(event, *args, **kwargs)

    never_compile(_note_record)
    return between_graphs(record)


def _note_record(
    found: ComputeStream, event: Any, stream: Any = None, *args: Any, **kwargs: Any
) -> None:
    try:
        group = found.groups_by_stream.get(_id_of(stream))
    except Exception as error:
        survive(error, "following a CUDA event")
        return
    if group is None:
        found.groups_by_event.pop(id(event), None)
        return
    if len(found.groups_by_event) > _MAX_KNOWN_EVENTS:
        found.groups_by_event.clear()
    found.groups_by_event[id(event)] = group


def _wrap_wait(original: Any) -> Any:
    torch, recorder = sys.modules["torch"], active()  # torch is half imported

    def wait(event: Any, *args: Any, **kwargs: Any) -> Any:
        found: Any = recorder.timeline.device
        may_be_a_wait = recorder.core.on_switch and id(event) in found.groups_by_event
        if not may_be_a_wait or torch.compiler.is_compiling():
            return original(event, *args, **kwargs)
        outer = _enter_wait(found, event, *args, **kwargs)
        try:
            return original(event, *args, **kwargs)
        finally:
            recorder.core.leave(outer)

    never_compile(_enter_wait)
    return between_graphs(wait)


@guarded
def _enter_wait(
    found: ComputeStream, event: Any, stream: Any = None, *args: Any, **kwargs: Any
) -> int | None:
    group = found.groups_by_event.get(id(event))
    if group is None or _id_of(stream) != found.id:
        return None
    return active().core.enter_wait(group, module_calls.in_backward())


def _attach_streams(module: Any) -> None:
    """A stream's `wait_stream`, `wait_event` and `record_event` all end in these two."""
    never_compile(ComputeStream._mark)  # the core in C has no frame that would keep Dynamo out
    for name, wrapper in (("record", _wrap_record), ("wait", _wrap_wait)):
        plain = getattr(module.Event, name)
        wrap(module.Event, name, wrapper)
        _methods.append((module.Event, name, plain, getattr(module.Event, name)))
    _see_events(False)


def _see_events(is_on: bool) -> None:
    """FSDP records hundreds of events in a step, so only timed steps have the wrappers in place."""
    for cls, name, plain, wrapped in _methods:
        if getattr(cls, name) is (plain if is_on else wrapped):
            setattr(cls, name, wrapped if is_on else plain)


INTEGRATION = Integration(
    "torch.device_time",
    {
        "torch.autograd": lambda module: backward.before_sampled.append(_find_stream),
        "torch.cuda.streams": _attach_streams,
    },
)
