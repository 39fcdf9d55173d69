"""Times the parts of some steps by the GPU's clock, since its host only enqueues the work.

A CUDA event marks each change of part. Between two marks the GPU did what the host had enqueued in
that part, or stood idle for it. The events are read in a later step, once they have happened.
"""

import collections
import itertools
import os
import sys
from time import perf_counter
from typing import Any

from distlog.events.timing import CHECKPOINT, EVALUATION, OTHER, PARTS
from distlog.integrations.torch import backward, module_calls
from distlog.integrations.torch.tensors import leaves
from distlog.keeping import never_free
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_EARLY_STEPS, _EVERY_SECONDS = 32, 1.0
_MAX_MARKS, _MAX_UNREAD_STEPS = 200, 16
Marks = list[tuple[int, Any]]  # the part that ended, and its event


class DeviceClock:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._marks: Marks = []
        self._unread: collections.deque[Marks] = collections.deque()
        self._due = 0.0

    @guarded
    def begin_step(self) -> None:
        timeline = active().timeline
        is_wanted = active().steps.count < _EARLY_STEPS or perf_counter() > self._due
        if not (is_wanted or self._marks or self._unread):
            return
        if timeline.on_switch:
            self._unread.append(self._marks)
        self._marks, timeline.on_switch = [], None
        if module_calls.is_tracing():
            return
        self._read()
        if is_wanted and len(self._unread) < _MAX_UNREAD_STEPS:
            self._due, timeline.on_switch = perf_counter() + _EVERY_SECONDS, self._mark
            self._mark(OTHER)

    @guarded
    def _mark(self, ended: int) -> None:
        is_unusual = ended in (EVALUATION, CHECKPOINT) or len(self._marks) == _MAX_MARKS
        if is_unusual or module_calls.is_tracing():
            active().timeline.on_switch = None  # this step is left out
            return
        cuda = sys.modules["torch"].cuda
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self._device))
        self._marks.append((ended, event))

    def _read(self) -> None:
        while self._unread and all(event.query() for _, event in reversed(self._unread[0])):
            seconds = [0.0] * len(PARTS)
            for (_, start), (part, end) in itertools.pairwise(self._unread.popleft()):
                seconds[part] += start.elapsed_time(end) / 1000  # below 0 after a change of stream
            active().timeline.add_device_time([max(spent, 0) for spent in seconds])


_clock: DeviceClock | None = None


def _attach(module: object) -> None:
    backward.before.append(_find_device)
    os.register_at_fork(after_in_child=_abandon)


def _find_device(losses: Any) -> None:
    """The loss's, since the current device may have no context yet."""
    if _clock or not (losses and active().steps.sampled):
        return
    with leaves.unseen():
        device = losses[0].device if getattr(losses[0], "is_cuda", False) else None
    # A fake tensor, with which a script estimates its memory, names a GPU that it does not use.
    if device and not hasattr(losses[0], "fake_mode"):
        start(device)


def start(device: Any) -> None:
    global _clock
    _clock = DeviceClock(device)
    active().steps.before_step.append(_clock.begin_step)


def _abandon() -> None:
    """Freeing its CUDA events would abort a forked child."""
    global _clock
    never_free(_clock)
    _clock = None


INTEGRATION = Integration("torch.device_time", {"torch.autograd": _attach})
