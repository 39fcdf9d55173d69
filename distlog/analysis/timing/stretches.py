"""Each rank's time as stretches of steps, each divided into parts that add up.

What no wrapper measured is divided as the looks at the stack were. On a GPU the parts of a step are
then set by the device's clock.
"""

import bisect
import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from distlog.analysis.record import Record
from distlog.events.collectives import WaitTimes
from distlog.events.job import Steps
from distlog.events.timing import (
    CHECKPOINT,
    COMMUNICATION,
    COMPUTE,
    DATA,
    EVALUATION,
    OTHER,
    PARTS,
    Sampled,
    TimeWindow,
)

HOST, DEVICE = "host", "device"
IN_A_STEP = (DATA, COMMUNICATION, COMPUTE, OTHER)
_ENOUGH_LOOKS = 8  # a stretch with fewer borrows those of the stretches that are like it
_STARTUP_WINDOWS = 2
_PAUSE_MS, _PAUSED_STEPS = 20, 2
Line = tuple[int, str]  # a part, and a line of the user's code


@dataclass(slots=True)
class Stretch:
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
        """Whether its steps say how fast the job is."""
        return bool(self.lengths_ms) and not (self.is_startup or self.waits_for_pause)


def by_attempt(record: Record) -> dict[int, dict[int, list[Stretch]]]:
    """And by rank, in order."""
    return {one.number: _of_attempt(record, one.number) for one in record.manifest.attempts}


def steady(record: Record, attempt: int) -> dict[int, list[Stretch]]:
    ranks = record.derived(by_attempt)[attempt].items()
    chosen = {rank: [one for one in own if one.is_steady] for rank, own in ranks}
    return {rank: own for rank, own in chosen.items() if own}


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
    windows: dict[int, list[tuple[int | None, TimeWindow]]] = collections.defaultdict(list)
    for event in record.typed(TimeWindow, attempt):
        for rank in event.ranks if len(event.data.spent_ms) == len(PARTS) else ():
            windows[rank].append((event.step, event.data))
    if not windows:
        return _undivided(record, attempt)
    waits = _device_waits(record, attempt)
    ranks = {rank: _of_rank(own, waits.get(rank, [])) for rank, own in sorted(windows.items())}
    _mark_waits_for_pauses(ranks)
    return ranks


def _undivided(record: Record, attempt: int) -> dict[int, list[Stretch]]:
    ranks: dict[int, list[Stretch]] = collections.defaultdict(list)
    for event in record.typed(Steps, attempt):
        steps, total_ms = event.data.count, event.data.total_ms
        for rank in event.ranks if steps > 0 else ():
            spent = [total_ms if part == OTHER else 0 for part in range(len(PARTS))]
            made = Stretch(event.step, steps, event.time, spent, [total_ms / steps])
            made.is_startup = not ranks[rank]
            ranks[rank].append(made)
    return dict(sorted(ranks.items()))


def _of_rank(
    windows: list[tuple[int | None, TimeWindow]], waits: list[tuple[int, float]]
) -> list[Stretch]:
    pools: dict[tuple[int, ...], list[Sampled]] = collections.defaultdict(list)
    for _, window in windows:
        for part in IN_A_STEP:
            pools[_likeness(window, part)] += _looks(window, part)
    pooled = {key: _shares(own) for key, own in pools.items()}
    stretches, device_ms = [], list[float]()
    has_stepped = windows[0][1].number > _STARTUP_WINDOWS  # an excerpt may lack the first ones
    for step, window in windows:
        spent = [max(ms, 0) for ms in window.spent_ms]
        made = Stretch(step, window.steps, window.end_us / 1e6, spent, window.lengths_ms)
        made.samples = window.samples
        has_stepped = has_stepped and window.number > 0  # a rank may be several processes in turn
        made.is_startup, has_stepped = not has_stepped, has_stepped or window.steps > 0
        shares = {}
        for part in IN_A_STEP:
            own = _looks(window, part)
            has_enough = sum(sampled.looks for sampled in own) >= _ENOUGH_LOOKS
            shares[part] = _shares(own) if has_enough else pooled[_likeness(window, part)]
        device_ms = window.device_ms if len(window.device_ms) == len(PARTS) else device_ms
        host_ms = spent[OTHER]
        if sum(device_ms) > 0 and made.steps and not made.is_startup:
            _take_device_clock(made, device_ms, waits)
        _divide(made, shares, host_ms)
        stretches.append(made)
    return stretches


def _looks(window: TimeWindow, part: int) -> list[Sampled]:
    """Their `ms` add up to their number: in a pool, a window with few looks must not count most."""
    own = [one for one in window.sampled if one.measured == part and one.told in range(len(PARTS))]
    weight = sum(one.looks for one in own) / (sum(one.ms for one in own) or 1)
    return [one._replace(ms=one.ms * weight) for one in own]


def _likeness(window: TimeWindow, part: int) -> tuple[int, ...]:
    """Windows whose steps spend about as long in a part most likely do the same there."""
    size = round(math.log2(max(window.spent_ms[part] / max(window.steps, 1), 1)) / 2)
    return part, size, window.spent_ms[EVALUATION] > 0


def _shares(sampled: list[Sampled]) -> dict[Line, float]:
    total, shares = sum(one.ms for one in sampled), collections.defaultdict[Line, float](float)
    for one in sampled if total > 0 else ():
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


def _device_waits(record: Record, attempt: int) -> dict[int, list[tuple[int, float]]]:
    """By rank: for some steps, the share for which its GPU waited in collectives."""
    found = collections.defaultdict(list)
    for event in record.typed(WaitTimes, attempt):
        timed = event.data.steps
        if event.data.clock == DEVICE and (total_ms := sum(length for _, length, _ in timed)):
            for rank in event.ranks:
                found[rank].append((timed[0][0], sum(waited for *_, waited in timed) / total_ms))
    return {rank: sorted(own) for rank, own in found.items()}


def _take_device_clock(
    stretch: Stretch, device_ms: list[float], waits: list[tuple[int, float]]
) -> None:
    spent, stepping_ms = stretch.spent_ms, stretch.stepping_ms
    for part in IN_A_STEP:
        spent[part] = stepping_ms * device_ms[part] / sum(device_ms)
    if waits:  # most are issued inside the model, and so lie in its compute
        latest = max(bisect.bisect(waits, (stretch.last_step or 0, math.inf)) - 1, 0)
        hidden = min(max(waits[latest][1] * stepping_ms - spent[COMMUNICATION], 0), spent[COMPUTE])
        spent[COMPUTE] -= hidden
        spent[COMMUNICATION] += hidden
    stretch.clock = DEVICE


def _mark_waits_for_pauses(ranks: dict[int, list[Stretch]]) -> None:
    """The others wait for a rank that saves or evaluates alone, in that step or the next."""
    brief = [one for own in ranks.values() for one in own if 0 < one.steps <= _PAUSED_STEPS]
    paused = {
        step
        for one in brief
        if one.pause_ms > _PAUSE_MS
        for step in range(one.first_step, one.first_step + one.steps + 1)
    }
    for own in ranks.values():
        waiting = [one for one in own if 0 < one.steps <= _PAUSED_STEPS and one.last_step in paused]
        if sum(one.steps for one in waiting) < sum(one.steps for one in own) / 2:
            for one in waiting:
                one.waits_for_pause = True
