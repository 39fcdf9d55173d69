"""The hot core: a rank's position, the clock that divides its time, and its ring of calls.

It takes plain numbers, writes the fixed records of `store/ring.py`, and has no state but its own.
It knows nothing of torch or the recorder. `_compiled.c` has the same hot methods, which take their
arguments by position. Change the two together.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import add
from threading import get_ident
from time import perf_counter, time_ns

from distlog.events.timing import COMMUNICATION, COMPILE, COMPUTE, DATA, EVALUATION, OTHER, PARTS
from distlog.store import ring
from distlog.store.progress import PHASES, SETUP
from distlog.store.ring import CALLING, METRIC, PACKERS, SLOT_BYTES, SLOTS, STATE_AT


class Lap:
    """The seconds since the last step began, divided in several ways."""

    __slots__ = ("forward", "parts", "phases", "sections", "waits")

    def __init__(self) -> None:
        self.parts = [0.0] * len(PARTS)
        self.forward = 0.0  # the compute of the forward passes, in a timed step
        self.phases = [0.0] * len(PHASES)
        self.waits: dict[int, float] = defaultdict(float)  # by the number of the group
        self.sections: dict[str, float] = defaultdict(float)  # as a TorchRec pipeline names them


class Core:
    def __init__(self, thread: int | None, age_seconds: float) -> None:
        self.step: int | None = None
        self.phase, self.beats = SETUP, 0
        self._publish: Callable[[int, int, int], None] = lambda step, phase, beats: None
        self.thread = thread  # the one that makes the steps
        self.part = OTHER
        self.lap = Lap()
        # This is told of each part that ends, and of the group that was waited for in it.
        self.on_switch: Callable[[int, int | None], object] | None = None
        self.clock, self.wall_clock = perf_counter, time_ns
        self.since = self._phase_since = self.clock() - age_seconds
        self._group: int | None = None
        self._section: str | None = None
        self.buffer = memoryview(bytearray(ring.SIZE))  # until the rank has a progress record
        self.serial = 0  # of the latest call
        self._next_serial = itertools.count(1).__next__  # no lock is needed between threads
        self._serials = [0] * SLOTS  # which call each slot holds now

    def move_to(self, buffer: memoryview, publish: Callable[[int, int, int], None]) -> None:
        """Goes on in a progress record. `publish` writes the step, phase and beats there."""
        buffer[:] = self.buffer
        self.buffer, self._publish = buffer, publish
        self.beat()

    def end_lap(self) -> Lap:
        # A signal handler that raises may have kept a wrapper from leaving its part or section.
        self.leave(self.part if self.part <= COMPUTE else OTHER)
        self._charge_phase(self.since)
        lap, self.lap, self._section = self.lap, Lap(), None
        return lap

    def fold_lap(
        self, parts: list[float], phases: list[float], shortest: float, longest: float, until: float
    ) -> float | None:
        """Ends a usual lap, adds it to these totals and returns its length.

        A lap with sections or a pause, of another length, or past `until` is left for `end_lap`.
        The waits of a lap that is folded mean nothing, and stay until then.
        """
        lap = self.lap
        if lap.sections or self._section is not None or self.part > COMPUTE:
            return None
        self.leave(self.part)
        self._charge_phase(self.since)
        length = sum(lap.parts)
        if any(lap.parts[EVALUATION:]) or not shortest <= length <= longest or self.since > until:
            return None
        parts[:], phases[:] = map(add, parts, lap.parts), map(add, phases, lap.phases)
        lap.parts, lap.phases = [0.0] * len(PARTS), [0.0] * len(PHASES)
        return length

    def begin_step(self, step: int, phase: int) -> None:
        self.step, self.phase, self.thread = step, phase, get_ident()
        self.beats += 1
        self._publish(step, phase, self.beats)

    def enter_phase(self, phase: int) -> None:
        """Whatever comes before the first step is the set-up."""
        self._charge_phase(self.clock())
        self.phase = SETUP if self.step is None else phase
        self._publish(self.step or 0, self.phase, self.beats)

    def enter_section(self, section: str | None) -> str | None:
        """Returns the section that this one interrupts."""
        self._charge_phase(self.clock())
        outer, self._section = self._section, section
        return outer

    def beat(self) -> None:
        """Shows that the rank is alive, in work that is no step."""
        self.beats += 1
        self._publish(self.step or 0, self.phase, self.beats)

    def enter(self, part: int) -> int | None:
        """Switches to a part of the timeline, and returns what `leave` needs."""
        outer = self.part
        if outer > COMPUTE or get_ident() != self.thread:
            return None
        self.leave(part)
        return outer

    def enter_wait(self, group: int, in_backward: bool) -> int | None:
        """Begins a wait for a group. A GPU's backward pass makes it from a thread of its own."""
        outer = self.part
        is_trainer = get_ident() == self.thread or (in_backward and outer == COMPUTE)
        if outer > DATA or self._group is not None or not is_trainer:
            return None
        self.leave(DATA if outer == DATA else COMMUNICATION)
        self._group = group
        return outer

    def enter_compile(self, in_backward: bool) -> int | None:
        """A backward graph is compiled in its first pass, which on a GPU has its own thread."""
        outer = self.part
        if outer > COMPUTE or not (in_backward or get_ident() == self.thread):
            return None
        self.leave(COMPILE)
        return outer

    def leave(self, outer: int | None) -> None:
        if outer is not None:
            now, group = self.clock(), self._group
            self.lap.parts[self.part] += now - self.since
            if group is not None:
                self.lap.waits[group] += now - self.since
            ended, self.part, self.since, self._group = self.part, outer, now, None
            if self.on_switch:
                self.on_switch(ended, group)

    def move(self, seconds: float, source: int, target: int) -> None:
        """Corrects time that turns out to have been another part's."""
        self.lap.parts[source] -= seconds
        self.lap.parts[target] += seconds

    def issue(
        self,
        site: int,
        position: int,
        shape: Sequence[int] = (),
        values: int = -1,
        received: int = -1,
        calls: int = 1,
        state: int = CALLING,
        /,
    ) -> int:
        """Writes a call into the ring, and returns its serial number."""
        self.serial = serial = self._next_serial()
        slot, size, step = serial % SLOTS, len(shape), -1 if self.step is None else self.step
        self._serials[slot], us = serial, self.wall_clock() // 1000
        PACKERS[size](
            self.buffer, slot * SLOT_BYTES, *shape,
            state, size, site, calls, position, step, us, values, received, serial,
        )  # fmt: skip
        return serial

    def mark(self, serial: int, state: int) -> None:
        """Says how far a call has got, unless a later call has taken its slot."""
        slot = serial % SLOTS
        if self._serials[slot] == serial:
            self.buffer[slot * SLOT_BYTES + STATE_AT] = state

    def enter_native_code(self, site: int, position: int, least_calls: int) -> None:
        """Notes that C++ is about to issue calls. An abort may come before Python runs again."""
        step = -1 if self.step is None else self.step
        fields = (position, step, self.wall_clock() // 1000, -1, -1, 1)
        PACKERS[0](self.buffer, ring.INSIDE_AT, CALLING, 0, site, least_calls, *fields)

    def leave_native_code(self) -> None:
        self.buffer[ring.INSIDE_AT : ring.PATTERN_EVENTS_AT] = bytes(SLOT_BYTES)

    def set_pattern_events(self, count: int) -> None:
        ring.COUNT.pack_into(self.buffer, ring.PATTERN_EVENTS_AT, count)

    def put_metric(
        self, slot: int, series: int, serial: int, step: int, us: int, value: float
    ) -> None:
        at = ring.METRICS_AT + slot * METRIC.size
        METRIC.pack_into(self.buffer, at, series, serial, step, us, value)

    def clear_metrics(self) -> None:
        self.buffer[ring.METRICS_AT :] = bytes(ring.SIZE - ring.METRICS_AT)

    def _charge_phase(self, now: float) -> None:
        self.lap.phases[self.phase] += now - self._phase_since
        if self._section:
            self.lap.sections[self._section] += now - self._phase_since
        self._phase_since = now
