"""Each rank's time as stretches of steps, each divided into parts that add up.

On a GPU the parts of a step are those of its compute stream. What no wrapper measured is divided as
the looks at the stack were.
"""

import collections
import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec.structs import replace

from distlog.analysis.record import Record
from distlog.analysis.timing.device_clock import DeviceClock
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
_IN_MEMORY_BYTES = 16 << 20
Line = tuple[int, str]  # a part, and a line of the user's code


class Stretch(msgspec.Struct, array_like=True, gc=False):
    window: TimeWindow  # as it was recorded
    last_step: int | None
    steps: int
    end: float  # on the rank's own clock
    spent_ms: list[float]  # in the order of PARTS
    lengths_ms: list[float]
    samples: int = 0
    lines_ms: dict[Line, float] = {}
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


class ByRank(Mapping[int, list[Stretch]]):
    """One attempt's stretches. They lie in a temporary file, and are read a rank at a time.

    A large run's do not fit in memory together, so reduce each rank's before reading the next.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, int]] = {}  # each rank's offset and size
        self._paused_steps: set[int] = set()

    def add(self, ranks: list[int], stretches: list[Stretch]) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        size = self._file.write(msgspec.msgpack.encode(stretches))
        self._places |= dict.fromkeys(ranks, (offset, size))
        for one in filter(_is_brief, stretches):
            if one.pause_ms > _PAUSE_MS:
                self._paused_steps.update(range(one.first_step, one.first_step + one.steps + 1))

    def __getitem__(self, rank: int) -> list[Stretch]:
        offset, size = self._places[rank]
        self._file.seek(offset)
        stretches = _decode(self._file.read(size))
        # The others wait for a rank that saves or evaluates alone, in that step or the next.
        waiting = [s for s in stretches if s.last_step in self._paused_steps and _is_brief(s)]
        if sum(one.steps for one in waiting) < sum(one.steps for one in stretches) / 2:
            for one in waiting:
                one.waits_for_pause = True
        return stretches

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._places))

    def __len__(self) -> int:
        return len(self._places)


_decode = msgspec.msgpack.Decoder(list[Stretch]).decode


def _is_brief(stretch: Stretch) -> bool:
    return 0 < stretch.steps <= _PAUSED_STEPS


def by_attempt(record: Record) -> dict[int, ByRank]:
    found = {attempt.number: ByRank() for attempt in record.manifest.attempts}
    for attempt, ranks, events in record.by_rank(TimeWindow):
        if windows := [(e.step, e.data) for e in events if len(e.data.spent_ms) == len(PARTS)]:
            found[attempt].add(ranks, _of_rank(windows))
    return found


def steady(record: Record, attempt: int) -> Iterator[tuple[int, list[Stretch]]]:
    """Yields each rank that has steady stretches, with those."""
    for rank, stretches in record.derived(by_attempt)[attempt].items():
        if chosen := [one for one in stretches if one.is_steady]:
            yield rank, chosen


def is_divided(record: Record) -> bool:
    """The run recorded the parts of its steps, and not only their lengths."""
    return TimeWindow.kind in record.kinds


def joined(stretches: list[Stretch]) -> Stretch:
    """Adds up one rank's consecutive stretches. Only the median of their lengths is kept."""
    median_ms = step_quantile(stretches, 0.5)
    return replace(
        stretches[-1],
        steps=sum(one.steps for one in stretches),
        spent_ms=list(map(sum, zip(*(one.spent_ms for one in stretches), strict=True))),
        lengths_ms=[] if median_ms is None else [median_ms],
        samples=sum(one.samples for one in stretches),
        lines_ms=lines_ms(stretches),
    )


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


def _of_rank(windows: list[tuple[int | None, TimeWindow]]) -> list[Stretch]:
    pools: dict[tuple[int, ...], list[Sampled]] = collections.defaultdict(list)
    for _, window in windows:
        for part in {sampled.measured for sampled in window.sampled}.intersection(IN_A_STEP):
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
            if sum(s.looks for s in window.sampled if s.measured == part) >= _ENOUGH_LOOKS:
                shares[part] = _shares(_looks(window, part))
            else:
                shares[part] = pooled.get(_likeness(window, part), {})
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
