"""Times how long the rank waits in collectives, in some steps. That needs no shared clock.

Where calls only enqueue, the host's times say nothing of the device's, so CUDA events are used.
They are read in a later step, once they have happened.
"""

import collections
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from distlog.events.collectives import WaitTimes
from distlog.events.timing import COMMUNICATION, COMPUTE
from distlog.integrations.torch import module_calls
from distlog.integrations.torch.ledger.groups import Series
from distlog.recording.timeline import Timeline

_FIRST_STEP, _EARLY_STEPS = 2, 34  # the first steps also set things up
_BURST, _BURST_EVERY = 8, 512  # steps in a row, since gradients may be reduced in only some
_SLOW_STEP_SECONDS = 0.2  # timing each of these costs nothing to speak of
_STEPS_PER_EVENT, _SECONDS_PER_EVENT = 32, 30
_MAX_DEVICE_WAITS, _MAX_UNREAD_STEPS = 500, 16
_PROBE_SECONDS = 0.5
Started = tuple[Series, Any]


class ReductionWaits:
    """Divides DDP's backward passes on the host into their own work and the wait that follows.

    Seeing where the wait begins takes two hooks, so that is done only now and then. The other
    passes are taken to work as long as the last ones that were seen.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._began = self._probed = 0.0
        self._worked: float | None = None
        self._usually_works: float | None = None

    def begin_pass(self) -> bool:
        """Returns whether to look for the beginning of this one's wait."""
        self._began, self._worked = perf_counter(), None
        return self._began - self._probed > _PROBE_SECONDS

    def begin_wait(self) -> None:
        self._probed = perf_counter()
        self._worked = self._probed - self._began
        self._usually_works = (self._worked + (self._usually_works or self._worked)) / 2

    def end_pass(self) -> None:
        if worked := self._worked or self._usually_works:
            waited = max(perf_counter() - self._began - worked, 0)
            self._timeline.move(waited, COMPUTE, COMMUNICATION)


class WaitTimer:
    def __init__(self, emit: Callable[[WaitTimes], None]) -> None:
        self.is_on = False
        self._emit = emit
        self._began = self._flushed = perf_counter()
        self._host_seconds = 0.0
        self._events: list[tuple[Any, Any]] = []
        self._unread: collections.deque[tuple[int, float, list[tuple[Any, Any]]]]
        self._unread = collections.deque()
        self._times: dict[str, list[tuple[int, float, float]]] = {"host": [], "device": []}

    def start(self, series: Series) -> Started | None:
        if not series.enqueues:
            return series, perf_counter()
        event = self._event(series)
        return (series, event) if event else None

    def stop(self, started: Started) -> None:
        series, start = started
        if not series.enqueues:
            self._host_seconds += perf_counter() - start
        elif end := self._event(series):
            self._events.append((start, end))

    def _event(self, series: Series) -> Any:
        """On the device of the group's tensors: the current one may have no context yet."""
        cuda = sys.modules["torch"].cuda
        has_room = len(self._events) < _MAX_DEVICE_WAITS
        if not (series.device and has_room and cuda.is_initialized()) or module_calls.is_tracing():
            return None
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(series.device))
        return event

    def end_step(self, step: int | None, count: int) -> None:
        """`count` steps have begun, and the next one is about to."""
        now = perf_counter()
        seconds, self._began = now - self._began, now
        if self.is_on and step is not None:
            self._keep(step, round(seconds * 1000, 2))
        if self._unread:
            self._read()
        is_chosen = count < _EARLY_STEPS or count % _BURST_EVERY < _BURST
        is_wanted = count >= _FIRST_STEP and (is_chosen or seconds > _SLOW_STEP_SECONDS)
        self.is_on = is_wanted and len(self._unread) < _MAX_UNREAD_STEPS
        if now - self._flushed > _SECONDS_PER_EVENT:
            self.flush()

    def _keep(self, step: int, step_ms: float) -> None:
        if not self._events:
            self._add("host", step, step_ms, self._host_seconds * 1000)
        elif len(self._events) < _MAX_DEVICE_WAITS:
            self._unread.append((step, step_ms, self._events))
        self._host_seconds, self._events = 0.0, []

    def _read(self) -> None:
        if module_calls.is_tracing():
            return
        while self._unread and all(end.query() for _, end in reversed(self._unread[0][2])):
            step, step_ms, events = self._unread.popleft()
            waits = (start.elapsed_time(end) for start, end in events if start.query())
            self._add("device", step, step_ms, sum(waits))

    def _add(self, clock: str, step: int, step_ms: float, waited_ms: float) -> None:
        self._times[clock].append((step, step_ms, round(waited_ms, 2)))
        if len(self._times[clock]) >= _STEPS_PER_EVENT:
            self.flush()

    def flush(self) -> None:
        self._flushed = perf_counter()
        for clock, steps in self._times.items():
            if steps:
                self._times[clock] = []
                self._emit(WaitTimes(clock=clock, steps=steps))
