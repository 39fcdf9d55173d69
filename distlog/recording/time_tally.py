"""Adds up the laps of one window of the timeline, and makes its event."""

from collections import Counter
from operator import add
from typing import NamedTuple

from distlog.events.timing import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    MOST_LENGTHS,
    PARTS,
    DeviceStep,
    Sampled,
    StepPause,
    StepWaits,
    TimeWindow,
    folded,
    thinned_pauses,
)
from distlog.recording.hot.core import Lap
from distlog.store.progress import PHASES, SETUP

_LOOKS_A_STEP = 6  # no more count for waiting, so that one long step weighs like any other


class TimedStep(NamedTuple):
    """What only the host knows of a timed step, even if a GPU's clock divides it."""

    number: int
    paused: float
    cpu_wait: float
    input_values: int


class Tally:
    """All its times are in seconds."""

    def __init__(self) -> None:
        self.end: float | None = None  # of its last lap
        self.last_step: int | None = None
        self.steps = self.samples = 0
        self.lengths: list[float] = []
        self.lengths_sum = 0.0
        self.cpu_wait = self.workers_cpu_wait = 0.0
        self._pauses: list[StepPause] = []
        self.looks: list[Sampled] = []
        self.parts, self.phases = [0.0] * len(PARTS), [0.0] * len(PHASES)
        self._longest = 0.0
        self._sections, self._sectioned_steps = Counter[str](), 0
        self._waits: list[StepWaits] = []
        self._device_steps: list[DeviceStep] = []

    def add_lap(self, lap: Lap) -> None:
        self.parts = list(map(add, self.parts, lap.parts))
        self.phases = list(map(add, self.phases, lap.phases))
        if lap.sections:
            self._sections.update(lap.sections)
            self._sectioned_steps += 1

    def add_length(self, length: float, paused: float) -> None:
        self.lengths.append(length)
        self.lengths_sum += length
        if length + paused > self._longest:
            self._longest = length + paused

    def add_pauses(self, step: int, pauses: dict[str, float], length: float) -> None:
        for cause, seconds in pauses.items():
            self._pauses.append(StepPause(step, cause, _ms(seconds), _ms(length)))

    def add_waits(self, step: TimedStep, clock: str, length: float, lap: Lap) -> None:
        self._waits.append(
            StepWaits(
                step=step.number,
                clock=clock,
                step_ms=_ms(length),
                groups_ms={str(group): _ms(seconds) for group, seconds in lap.waits.items()},
                data_ms=_ms(lap.parts[DATA]),
                forward_ms=_ms(lap.forward),
                backward_ms=_ms(lap.parts[COMPUTE] - lap.forward),
                paused_ms=_ms(step.paused),
                cpu_wait_ms=_ms(step.cpu_wait),
                input_values=step.input_values,
            )
        )

    def add_device_step(self, step: int, parts: list[float]) -> None:
        self._device_steps.append(DeviceStep(step, list(map(_ms, parts))))

    def event(self, number: int, end_us: int, is_past_startup: bool) -> TimeWindow:
        looks = min(len(self.looks), _LOOKS_A_STEP * self.steps) if is_past_startup else 0
        waiting = sum(look.told == COMMUNICATION for look in self.looks)
        phases = list(zip(PHASES, self.phases, strict=True))[SETUP + 1 :]
        pauses_ms: dict[str, float] = {}
        for pause in self._pauses:
            pauses_ms[pause.cause] = round(pauses_ms.get(pause.cause, 0) + pause.ms, 3)
        return TimeWindow(
            number=number,
            end_us=end_us,
            steps=self.steps,
            spent_ms=list(map(_ms, self.parts)),
            lengths_ms=list(map(_ms, _quantiles(self.lengths))),
            longest_ms=_ms(self._longest),
            phases_ms={name: _ms(seconds) for name, seconds in phases if seconds > 0},
            pipeline_ms={name: _ms(seconds) for name, seconds in self._sections.items()},
            pipeline_steps=self._sectioned_steps,
            samples=self.samples,
            sampled=folded(self.looks),
            looks=looks,
            waiting_looks=round(waiting * looks / max(len(self.looks), 1)),
            pauses=thinned_pauses(self._pauses),
            pauses_ms=pauses_ms,
            cpu_wait_ms=_ms(self.cpu_wait),
            workers_cpu_wait_ms=_ms(self.workers_cpu_wait),
            waits=self._waits,
            device_steps=self._device_steps,
        )


def _ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1000  # rounding to decimal places takes several times as long


def _quantiles(values: list[float]) -> list[float]:
    ordered, count = sorted(values), min(len(values), MOST_LENGTHS)
    return [ordered[int((place + 0.5) * len(values) / count)] for place in range(count)]
