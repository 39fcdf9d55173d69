"""A rank's one timeline. It gathers the hot core's laps into windows, and records each window.

Each moment of the thread that makes the steps belongs to one part, such as data or compute. The
parts after `COMPUTE` in `PARTS` hold whatever runs inside them, so no hook switches away from one.
"""

import sys
import time
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from types import CodeType
from typing import Any, Protocol

from distlog.events.timing import (
    CHECKPOINT,
    COMPILE,
    COMPUTE,
    EVALUATION,
    HOST,
    OTHER,
    Sampled,
    TimeWindow,
)
from distlog.recording import schedule
from distlog.recording.delays import HoldUps
from distlog.recording.hot.core import Core, Lap
from distlog.recording.time_tally import Tally, TimedStep
from distlog.store.progress import BETWEEN, FORWARD, PHASES

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.2, 30  # of a window
_WINDOWS_A_LIFE = 40  # a window lasts a fortieth of the time that the steps have taken so far
_SINGLE_STEPS = 11  # the first step and ten more have a window each, to compare later ones with
# A step that differs this much from those before it starts a window, so a change has its own step.
_CHANGE, _LEAST_CHANGE_SECONDS = 1.6, 0.005
_SPARE_WINDOWS = 20  # changes may start so many in a row, and each full window earns two more
_MOST_LOOKS = 5000  # a job may never make another step


class Device(Protocol):
    """A GPU's compute stream, which divides the timed steps in place of the host."""

    def end_step(self, step: TimedStep | None, is_next_timed: bool) -> None:
        """`step` is None if what ends now is not to be kept."""


class Timeline:
    __slots__ = ("__dict__", "is_timed")  # for the core in C

    def __init__(self, core: Core, emit: Callable[[TimeWindow, int | None], None]) -> None:
        self.is_timed = False  # this step's waits are measured; see `schedule.is_timed`
        self.device: Device | None = None
        self.looks: list[Sampled] = []  # of this step; the watchdog thread adds to it
        self.step_callers: set[CodeType] = set()  # the functions from which steps are made
        self.model: Callable[[], Any] = lambda: None  # a weak reference to the one that trains
        self.samples = self.batch_size = 0  # the examples of this step, and of one batch
        self.input_values = 0  # that the root model has been given in this step, if it is timed
        self.delays = HoldUps()
        self.tally = Tally()  # of the open window
        self._core, self._emit = core, emit
        self._evaluated: tuple[list[float], int] | None = (
            None  # the lap at the last evaluation call
        )
        self._computed = 0.0  # the lap's compute when `compute` was last called, in a timed step
        self._serial = 0  # of the last call before this step
        self._window_ends = self._first_began = core.since
        self._windows, self._steps, self._spare = 0, 0, _SPARE_WINDOWS
        self._usual_until = 0  # the steps up to this count may only add to the open window

    @property
    def part(self) -> int:
        return self._core.part

    @property
    def thread(self) -> int | None:
        return self._core.thread

    @property
    def is_evaluating(self) -> bool:
        """Says whether the job has evaluated since it last trained."""
        return self._evaluated is not None

    def compute(self, is_on: bool) -> None:
        """Switches to compute or back, for hooks that are not told when their call raises."""
        if self._core.enter(COMPUTE if is_on else OTHER) is not None:
            self._evaluated = None
            if self.is_timed:
                core = self._core
                computed = core.lap.parts[COMPUTE]
                if not is_on and core.phase == FORWARD:
                    core.lap.forward += max(computed - self._computed, 0)
                self._computed = computed

    def note_evaluation(self) -> None:
        """Notes a model's call with no gradients. The time since the last such call is evaluation,
        unless the job trained meanwhile."""
        core = self._core
        if core.part > COMPUTE or get_ident() != core.thread:
            return
        core.leave(core.part)
        if self._evaluated:
            parts, looks = self._evaluated
            for part in range(EVALUATION):
                core.move(core.lap.parts[part] - parts[part], part, EVALUATION)
            del self.looks[looks:]
        self._evaluated = core.lap.parts.copy(), len(self.looks)

    def note_callers(self) -> None:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            self.step_callers.add(frame.f_code)

    def add_look(self, look: Sampled) -> None:
        if len(self.looks) + len(self.tally.looks) < _MOST_LOOKS:
            self.looks.append(look)

    def end_step(self, is_step: bool) -> None:
        """Runs as each step begins. `is_step` is false if no training step came before it."""
        if is_step and self._steps < self._usual_until and self._end_usual_step():
            return
        core = self._core
        lap = core.end_lap()
        paused = lap.parts[EVALUATION] + lap.parts[CHECKPOINT] + lap.parts[COMPILE]
        length = sum(lap.parts) - paused
        pauses = self.delays.take_pauses(lap, length, paused > 0)
        if is_step and (not self._steps or self._is_change(length, paused)):
            self._close()
        if pauses and is_step and self._steps:
            self.tally.add_pauses(core.step or 0, pauses, length + lap.parts[COMPILE])
        if paused and (is_step or self._steps):  # the longest phase is the one that had the pause
            lap.phases[lap.phases.index(max(lap.phases))] -= paused
        self._add(lap, is_step)
        if is_step:
            self.tally.add_length(length, paused)
        was_timed, timed = self.is_timed, None
        if was_timed:
            timed = self._end_timed_step(
                lap, is_step, length, 0 if paused else sum(pauses.values())
            )
        if self._steps <= 1:  # the first step also sets things up
            self._first_began = core.since
        is_single = not self._windows or (is_step and self._steps <= _SINGLE_STEPS)
        is_full = not is_single and self._steps > 0 and core.since > self._window_ends
        if is_full:
            self._spare = min(self._spare + 2, _SPARE_WINDOWS)
        steps_in_window = 0 if is_single or is_full else self.tally.steps
        calls, self._serial = core.serial - self._serial, core.serial
        gpu_calls = calls if self.device else 0
        self.is_timed = schedule.is_timed(self._steps, steps_in_window, length, gpu_calls)
        if self.is_timed and not was_timed:  # a window's first step is timed, so none is left out
            self.tally.cpu_wait += self.delays.take_cpu_wait()
        if is_single or is_full:
            self._close()
        is_usual = not self.is_timed and self.tally.lengths
        self._usual_until = schedule.next_burst(self._steps) - 1 if is_usual else 0
        if self.device:
            self.device.end_step(None if paused else timed, self.is_timed)

    def _end_usual_step(self) -> bool:
        """Does what the rest of `end_step` would, for a step that only adds to its window."""
        core, tally = self._core, self.tally
        if not self.delays.has_no_pause():
            return False
        usual = tally.lengths_sum / len(tally.lengths)
        shortest = (usual - _LEAST_CHANGE_SECONDS) / _CHANGE
        longest = min(usual * _CHANGE + _LEAST_CHANGE_SECONDS, schedule.SLOW_STEP_SECONDS)
        length = core.fold_lap(tally.parts, tally.phases, shortest, longest, self._window_ends)
        if length is None:
            return False
        tally.add_length(length, 0)
        self._count(True)
        self._serial = core.serial
        if self.device:
            self.device.end_step(None, False)
        return True

    def _end_timed_step(
        self, lap: Lap, is_step: bool, length: float, paused: float
    ) -> TimedStep | None:
        cpu_wait, values, self.input_values = self.delays.take_cpu_wait(), self.input_values, 0
        self.tally.cpu_wait += cpu_wait
        if not is_step:
            return None
        timed = TimedStep(self._core.step or 0, paused, cpu_wait, values)
        if not self.device:
            self.tally.add_waits(timed, HOST, length, lap)
        return timed

    def flush(self, is_step: bool) -> None:
        """Runs at the end. The last step's length is unknown, since no other follows it."""
        core = self._core
        core.on_switch, self.is_timed, self._usual_until = None, False, 0
        self.tally.cpu_wait += self.delays.take_cpu_wait()
        self._close()
        phases = core.lap.phases.copy() if core.phase == BETWEEN else [0.0] * len(PHASES)
        lap = core.end_lap()
        lap.phases = phases  # without the time since the last step was complete
        self._add(lap, is_step)
        self._close()

    def _is_change(self, length: float, paused: float) -> bool:
        lengths = self.tally.lengths
        if not (lengths and self._spare):
            return False
        usual = self.tally.lengths_sum / len(lengths)
        shorter, longer = (usual, length + paused) if length + paused > usual else (length, usual)
        if is_change := longer > shorter * _CHANGE + _LEAST_CHANGE_SECONDS:
            self._spare -= 1
        return is_change

    def _add(self, lap: Lap, is_step: bool) -> None:
        self.tally.add_lap(lap)
        self._count(is_step)

    def _count(self, is_step: bool) -> None:
        tally = self.tally
        tally.end = self._core.since
        self._steps += is_step
        tally.steps += is_step
        tally.last_step = self._core.step if self._steps else None
        tally.samples += self.samples
        self.samples, self._evaluated = 0, None
        if self.looks:
            looks, self.looks = self.looks, []
            tally.looks += looks

    def _close(self) -> None:
        tally = self.tally
        if tally.end is None:
            return
        age = (tally.end - self._first_began) / _WINDOWS_A_LIFE
        self._window_ends = tally.end + min(max(age, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self.tally, self._windows = Tally(), self._windows + 1
        end_us = round((time.time() - (perf_counter() - tally.end)) * 1e6)
        self._emit(tally.event(self._windows - 1, end_us, self._steps > 1), tally.last_step)
