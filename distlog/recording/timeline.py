"""Charges each moment of the thread that makes the steps to one part, such as data or compute.

`enter`, `leave`, `compute` and `_end_step` run in every step.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import add, sub
from threading import get_ident
from time import perf_counter
from types import CodeType
from typing import Any

from distlog.events.timing import (
    CHECKPOINT,
    COMPUTE,
    EVALUATION,
    OTHER,
    PARTS,
    Sampled,
    TimeWindow,
)
from distlog.recording import threads
from distlog.recording.process_start import process_age
from distlog.recording.steps import BY_EVALUATION, StepCounter

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.2, 30
_WINDOWS_A_LIFE = 40  # a window is this part of the time that the steps have taken so far
# A step that differs this much from those before it starts a window, so a change has its own step.
_CHANGE, _LEAST_CHANGE_SECONDS = 1.6, 0.005
_SPARE_WINDOWS = 20
_QUANTILES, _MOST_LINES, _MOST_LOOKS = 20, 12, 5000
Look = tuple[int, int, str, float]  # as in Sampled, with its seconds


@dataclass(slots=True)
class _Mark:
    """The open window as it was at some moment."""

    spent: list[float]
    looks: int
    samples: int
    time: float


class Timeline:
    def __init__(self, steps: StepCounter, emit: Callable[[TimeWindow, int | None], None]) -> None:
        self.part = OTHER
        self.thread = threads.training().ident
        self.looks: list[Look] = []  # the watchdog thread adds to it
        self.step_calls: dict[CodeType, int] = {}  # where each caller of a step makes its call
        self.model: Callable[[], Any] = lambda: None  # a weak reference to the one that trains
        self.samples = self.batch_size = 0
        self.device_seconds = [0.0] * len(PARTS)
        self.on_switch: Callable[[int], object] | None = None  # is given the part that ends
        self._steps, self._emit = steps, emit
        self._spent = [0.0] * len(PARTS)
        self._since = perf_counter() - process_age()
        self._step_began = self._mark()
        self._evaluated: _Mark | None = None
        self._window_began = self._window_ends = self._first_began = self._since
        self._lengths: list[float] = []
        self._lengths_sum = 0.0
        self._windows, self._spare = 0, _SPARE_WINDOWS
        self._counted = self._ended = 0
        self._last_step: int | None = None
        steps.before_step.append(self._end_step)

    def enter(self, part: int) -> int | None:
        """Returns what `leave` needs."""
        outer = self.part
        if outer > COMPUTE or get_ident() != self.thread:
            return None
        self.leave(part)
        return outer

    def leave(self, outer: int | None) -> None:
        if outer is not None:
            now = perf_counter()
            self._spent[self.part] += now - self._since
            if self.on_switch:
                self.on_switch(self.part)
            self.part, self._since = outer, now

    def compute(self, is_on: bool) -> None:
        """For hooks that are not told when their call raises. A pipeline's step is all compute."""
        if self.part <= COMPUTE and self._steps.pipeline is None and get_ident() == self.thread:
            self.leave(COMPUTE if is_on else OTHER)
            self._evaluated = None

    def move(self, seconds: float, source: int, target: int) -> None:
        """For time that turns out to have been something else."""
        self._spent[source] -= seconds
        self._spent[target] += seconds

    def note_evaluation(self) -> None:
        """All between two signs of evaluation is evaluation, unless the job trained meanwhile."""
        if self.part > COMPUTE or get_ident() != self.thread:
            return
        self.leave(self.part)
        if earlier := self._evaluated:
            for part in range(EVALUATION):
                self.move(self._spent[part] - earlier.spent[part], part, EVALUATION)
            del self.looks[earlier.looks :]
        self._evaluated = self._mark()

    def flush(self) -> None:
        """At the end. The last step's length is unknown, since no other follows it."""
        self.on_switch = None
        self.leave(self.part)
        is_step = self._is_new_step()
        self._close(self._step_began)
        self._last_step = self._steps.number
        self._close(self._mark(), untimed_steps=int(is_step))

    def _mark(self) -> _Mark:
        return _Mark(self._spent.copy(), len(self.looks), self.samples, self._since)

    def _is_new_step(self) -> bool:
        """A pipeline that finds no data takes its step back."""
        steps, before = self._steps, self._counted
        self._counted = 0 if steps.source == BY_EVALUATION else steps.count
        return self._counted not in (0, before)

    def _end_step(self) -> None:
        self.thread, self._evaluated = get_ident(), None
        # A signal handler that raises may have kept a wrapper from leaving its part.
        self.leave(self.part if self.part <= COMPUTE else OTHER)
        if self._steps.sampled:
            self._note_callers()
        is_step = self._is_new_step()
        if is_step:
            self._add_step()
        self._last_step = self._steps.number if self._ended else None
        self._step_began = self._mark()
        if self._ended < 2:  # the first step also sets things up
            self._first_began = self._since
            if is_step or not self._windows:
                self._close(self._step_began)
        elif self._since > self._window_ends:
            self._spare = min(self._spare + 2, _SPARE_WINDOWS)
            self._close(self._step_began)

    def _add_step(self) -> None:
        began, spent = self._step_began, self._spent
        paused = spent[EVALUATION] - began.spent[EVALUATION]
        paused += spent[CHECKPOINT] - began.spent[CHECKPOINT]
        length = self._since - began.time - paused
        if self._lengths and self._spare:
            usual = self._lengths_sum / len(self._lengths)
            shorter, longer = (
                (usual, length + paused) if length + paused > usual else (length, usual)
            )
            if longer > shorter * _CHANGE + _LEAST_CHANGE_SECONDS:
                self._spare -= 1
                self._close(began)
        self._lengths.append(length)
        self._lengths_sum += length
        self._ended += 1

    def _note_callers(self) -> None:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            self.step_calls[frame.f_code] = frame.f_lasti

    def _close(self, end: _Mark, untimed_steps: int = 0) -> None:
        """Records the window up to `end`, and leaves what came after it in the next."""
        if end.time <= self._window_began:
            return
        event = TimeWindow(
            number=self._windows,
            end_us=round((time.time() - (perf_counter() - end.time)) * 1e6),
            steps=len(self._lengths) + untimed_steps,
            spent_ms=_in_ms(end.spent),
            lengths_ms=_in_ms(_quantiles(self._lengths)),
            samples=end.samples,
            sampled=_folded(self.looks[: end.looks]),
            device_ms=_in_ms(self.device_seconds) if any(self.device_seconds) else [],
        )
        self._spent = list(map(sub, self._spent, end.spent))
        del self.looks[: end.looks]
        self.samples -= end.samples
        self.device_seconds = [0.0] * len(PARTS)
        self._lengths, self._lengths_sum, self._evaluated = [], 0.0, None
        self._step_began = _Mark([0.0] * len(PARTS), 0, 0, end.time)
        self._window_began, self._windows = end.time, self._windows + 1
        self._window_ends = end.time + _window_seconds(end.time - self._first_began)
        self._emit(event, self._last_step)

    def add_look(self, look: Look) -> None:
        if len(self.looks) < _MOST_LOOKS:  # a job may never make another step
            self.looks.append(look)

    def add_device_time(self, seconds: list[float]) -> None:
        self.device_seconds = list(map(add, self.device_seconds, seconds))


def _window_seconds(age: float) -> float:
    return min(max(age / _WINDOWS_A_LIFE, _SHORTEST_SECONDS), _LONGEST_SECONDS)


def _in_ms(seconds: list[float]) -> list[float]:
    return [round(value * 1000, 3) for value in seconds]


def _quantiles(values: list[float]) -> list[float]:
    ordered, count = sorted(values), min(len(values), _QUANTILES)
    return [ordered[int((place + 0.5) * len(values) / count)] for place in range(count)]


def _folded(looks: list[Look]) -> list[Sampled]:
    """The rarer lines lose their name, and keep their part."""
    seconds: dict[str, float] = {}
    for _, _, line, stood_for in looks:
        seconds[line] = seconds.get(line, 0) + stood_for
    named = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_LINES]
    groups: dict[tuple[int, int, str], list[float]] = {}
    for measured, told, line, stood_for in looks:
        groups.setdefault((measured, told, line if line in named else ""), []).append(stood_for)
    return [Sampled(*key, len(own), round(sum(own) * 1000, 1)) for key, own in groups.items()]
