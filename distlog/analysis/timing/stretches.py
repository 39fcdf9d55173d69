"""Each rank's time as stretches of steps, each divided into parts that add up.

On a GPU the parts of a step are those of its compute stream. What no wrapper measured is divided as
the looks at the stack were.
"""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from distlog.analysis.record import Record
from distlog.analysis.timing import old_formats
from distlog.analysis.timing.device_clock import DeviceClock
from distlog.analysis.timing.old_formats import Windows
from distlog.events.timing import (
    CHECKPOINT,
    COMMUNICATION,
    COMPUTE,
    DATA,
    DEVICE,
    EVALUATION,
    HOST,
    IN_A_STEP,
    OTHER,
    PARTS,
    Sampled,
    TimeWindow,
)

_ENOUGH_LOOKS = 8  # a stretch with fewer borrows those of the stretches that are like it
_STARTUP_WINDOWS = 2  # the first step is in a window with no higher number
_PAUSE_MS, _PAUSED_STEPS = (
    20,
    2,
)  # the shortest pause, and the most steps that wait for one
Line = tuple[int, str]  # a part, and a line of the user's code


@dataclass(slots=True)
class Stretch:
    window: TimeWindow  # as it was recorded
    last_step: int | None
    steps: int
    end: float  # on the rank's own clock
    spent_ms: list[float]  # in the order of PARTS
    lengths_ms: list[float]
    samples: int = 0
    lines_ms: dict[Line, float] = field(default_factory=dict)
    clock: str = HOST
    is_startup: bool = False  # all up to the end of the first step
    waits_for_pause: bool = False  # for another rank's evaluation or checkpoint

    @property
    def first_step(self) -> int:
        return max((self.last_step or 0) - self.steps + 1, 0)

    @property
    def total_ms(self) -> float:
        return sum(self.spent_ms)

    @property
    def pause_ms(self) -> float:
        return self.spent_ms[EVALUATION] + self.spent_ms[CHECKPOINT]

    @property
    def stepping_ms(self) -> float:
        return self.total_ms - self.pause_ms

    @property
    def is_steady(self) -> bool:
        """Its steps say how fast the job is."""
        return bool(self.lengths_ms) and not (self.is_startup or self.waits_for_pause)


def by_attempt(record: Record) -> dict[int, dict[int, list[Stretch]]]:
    """Returns the stretches in order, by attempt and rank."""
    return {one.number: _of_attempt(record, one.number) for one in record.manifest.attempts}


def steady(record: Record, attempt: int) -> dict[int, list[Stretch]]:
    ranks = record.derived(by_attempt)[attempt].items()
    chosen = {rank: [one for one in stretches if one.is_steady] for rank, stretches in ranks}
    return {rank: stretches for rank, stretches in chosen.items() if stretches}


def is_divided(record: Record) -> bool:
    """The first release recorded only how long the steps took."""
    return bool(record.typed(TimeWindow))


def step_quantile(stretches: Iterable[Stretch], share: float) -> float | None:
    weighed = sorted((ms, s.steps / len(s.lengths_ms)) for s in stretches for ms in s.lengths_ms)
    left = share * sum(weight for _, weight in weighed)
    return next((ms for ms, weight in weighed if (left := left - weight) <= 1e-9), None)


def ms_a_step(stretches: list[Stretch], *parts: int) -> float:
    spent = sum(one.spent_ms[part] for one in stretches for part in parts or IN_A_STEP)
    return spent / max(sum(one.steps for one in stretches), 1)


def lines_ms(stretches: Iterable[Stretch]) -> collections.Counter[Line]:
    total = collections.Counter[Line]()
    for one in stretches:
        total.update(one.lines_ms)
    return total


def _of_attempt(record: Record, attempt: int) -> dict[int, list[Stretch]]:
    recorded: dict[int, Windows] = collections.defaultdict(list)
    for event in record.typed(TimeWindow, attempt):
        if len(event.data.spent_ms) == len(PARTS):
            for rank in event.ranks:
                recorded[rank].append((event.step, event.data))
    windows = old_formats.upgraded(record, attempt, recorded)
    ranks = {rank: _of_rank(windows[rank]) for rank in sorted(windows)}
    _mark_waits_for_pauses(ranks)
    return ranks


def _of_rank(windows: Windows) -> list[Stretch]:
    pools: dict[tuple[int, ...], list[Sampled]] = collections.defaultdict(list)
    for _, window in windows:
        for part in IN_A_STEP:
            pools[_likeness(window, part)] += _looks(window, part)
    pooled = {key: _shares(looks) for key, looks in pools.items()}
    device = DeviceClock([window for _, window in windows])
    stretches = []
    has_stepped = windows[0][1].number > _STARTUP_WINDOWS  # an excerpt may lack the first ones
    for step, window in windows:
        spent = [max(ms, 0) for ms in window.spent_ms]
        made = Stretch(window, step, window.steps, window.end_us / 1e6, spent, window.lengths_ms)
        made.samples = window.samples
        has_stepped = has_stepped and window.number > 0  # a rank may be several processes in turn
        made.is_startup, has_stepped = not has_stepped, has_stepped or window.steps > 0
        shares = {}
        for part in IN_A_STEP:
            looks = _looks(window, part)
            has_enough = sum(sampled.looks for sampled in looks) >= _ENOUGH_LOOKS
            shares[part] = _shares(looks) if has_enough else pooled[_likeness(window, part)]
        other_host_ms = spent[OTHER]
        if device.timed and made.steps and not made.is_startup:
            steps = range(made.first_step, made.first_step + made.steps)
            made.spent_ms, lengths_ms = device.divide(steps, spent)
            made.lengths_ms, made.clock = lengths_ms or made.lengths_ms, DEVICE
        _divide(made, shares, other_host_ms)
        stretches.append(made)
    return stretches


def _looks(window: TimeWindow, part: int) -> list[Sampled]:
    """Their `ms` add up to their number: in a pool, a window with few looks must not count most."""
    looks = [s for s in window.sampled if s.measured == part and s.told in range(len(PARTS))]
    weight = sum(one.looks for one in looks) / (sum(one.ms for one in looks) or 1)
    return [one._replace(ms=one.ms * weight) for one in looks]


def _likeness(window: TimeWindow, part: int) -> tuple[int, ...]:
    """Windows whose steps spend about as long in a part most likely do the same there."""
    size = round(math.log2(max(window.spent_ms[part] / max(window.steps, 1), 1)) / 2)
    return part, size, window.spent_ms[EVALUATION] > 0


def _shares(sampled: list[Sampled]) -> dict[Line, float]:
    total, shares = sum(one.ms for one in sampled), collections.defaultdict[Line, float](float)
    if total > 0:
        for one in sampled:
            shares[one.told, one.line] += one.ms / total
    return shares


def _divide(stretch: Stretch, shares: dict[int, dict[Line, float]], other_host_ms: float) -> None:
    spent, lines = stretch.spent_ms, collections.defaultdict[Line, float](float)
    for part in (DATA, COMMUNICATION, COMPUTE):
        for key, share in shares[part].items():
            lines[key] += share * spent[part]
    # A GPU is idle for less than its host is away, and first of all for the host's data.
    left = spent[OTHER]
    for (told, line), share in sorted(shares[OTHER].items(), key=lambda s: s[0][0] != DATA):
        ms = min(share * other_host_ms, left)
        left -= ms
        spent[OTHER] -= ms
        spent[told] += ms
        lines[told, line] += ms
    stretch.lines_ms = {line: ms for line, ms in lines.items() if line[1] and ms}


def _mark_waits_for_pauses(ranks: dict[int, list[Stretch]]) -> None:
    """The others wait for a rank that saves or evaluates alone, in that step or the next."""
    brief = {rank: [s for s in ranks[rank] if 0 < s.steps <= _PAUSED_STEPS] for rank in ranks}
    paused = {
        step
        for stretches in brief.values()
        for one in stretches
        if one.pause_ms > _PAUSE_MS
        for step in range(one.first_step, one.first_step + one.steps + 1)
    }
    for rank, stretches in ranks.items():
        waiting = [one for one in brief[rank] if one.last_step in paused]
        if sum(one.steps for one in waiting) < sum(one.steps for one in stretches) / 2:
            for one in waiting:
                one.waits_for_pause = True
