"""Tells memory that keeps rising from memory that jumps, swings or levels off.

A running rank asks this for its console's sake, and the reading side for its finding.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from distlog.events.timing import MemoryPoint

HOST, WORKERS, CUDA = "host", "workers", "cuda"
NAMES = {HOST: "host memory", WORKERS: "DataLoader workers' memory", CUDA: "GPU memory"}
LEAST_BYTES = 256 << 20  # a smaller rise may be no more than caches that warm up
DAY_SECONDS = 86_400
_SIZES: dict[str, Callable[[MemoryPoint], int | None]] = {
    HOST: lambda point: point.host_bytes,
    WORKERS: lambda point: point.workers_bytes,
    CUDA: lambda point: point.cuda_allocated_bytes,
}
LEAST_POINTS, LEAST_SECONDS = 8, 3  # a shorter series shows no trend
# While a job runs, a cache that is still filling looks like a leak. So the rise must be larger and
# must have lasted, and for longer if the limit is far.
_LIVE_SECONDS, _LIVE_BYTES = 6, 2 * LEAST_BYTES
_LIVE_FORESIGHT = 500  # the time that is left, over the time that the rise has lasted
_QUARTERS = 4
_STEADY = 0.4  # the slowest quarter's rate over the median


class Growth(NamedTuple):
    kind: str
    first: MemoryPoint
    last: MemoryPoint
    first_bytes: int
    last_bytes: int
    bytes_a_second: float

    @property
    def seconds(self) -> float:
        return (self.last.us - self.first.us) / 1e6

    def is_alarming_live(self, seconds_left: float) -> bool:
        """Says whether a job that is still running should be warned of this rise."""
        has_lasted = self.seconds >= _LIVE_SECONDS
        is_large = self.last_bytes - self.first_bytes >= _LIVE_BYTES
        is_near = seconds_left < min(DAY_SECONDS, self.seconds * _LIVE_FORESIGHT)
        return has_lasted and is_large and is_near

    def left_bytes(self, cuda_limit_bytes: int | None) -> int | None:
        if self.kind != CUDA:
            return self.last.available_bytes
        return cuda_limit_bytes and max(cuda_limit_bytes - self.last_bytes, 0)


def growths(points: Sequence[MemoryPoint]) -> Iterator[Growth]:
    """Yields a growth for each kind of memory that was still rising at the last step."""
    training = _while_training(points)
    for kind, size_of in _SIZES.items():
        known = [(point, size) for point in training if (size := size_of(point))]
        if known and (found := _growth(kind, *zip(*known, strict=True))):
            yield found


def _while_training(points: Sequence[MemoryPoint]) -> list[MemoryPoint]:
    """Keeps each step's first point, which comes before its evaluation or checkpoint.

    The first step also sets things up, and the last lasts while the script frees all that it held.
    """
    by_step = itertools.groupby(points, lambda point: point.step)
    return [next(step_points) for step, step_points in by_step if step is not None][1:-1]


def _growth(kind: str, points: Sequence[MemoryPoint], sizes: Sequence[int]) -> Growth | None:
    # What is given back later was no growth.
    floor = list(itertools.accumulate(reversed(sizes), min))[::-1]
    times = [point.us / 1e6 for point in points]
    span = times[-1] - times[0]
    while span >= LEAST_SECONDS:
        start = next(place for place, time in enumerate(times) if time >= times[-1] - span)
        if len(times) - start < LEAST_POINTS:
            break
        if rate := _steady_rate(times, floor, start):
            start = _onset(times, floor, start, rate)
            # A buffer that is filled and emptied in turn has been as large before.
            if floor[-1] - max([floor[start], *_earlier_peaks(sizes, floor, start)]) < LEAST_BYTES:
                return None
            return Growth(kind, points[start], points[-1], floor[start], floor[-1], rate)
        span /= 2
    return None


def _earlier_peaks(sizes: Sequence[int], floor: Sequence[int], start: int) -> list[int]:
    """Lists the peaks before `start` that lasted some points. A brief one may be a checkpoint's."""
    above = [size > least + LEAST_BYTES // 2 for size, least in zip(sizes, floor, strict=True)]
    teeth = itertools.groupby(zip(above[:start], sizes, strict=False), lambda pair: pair[0])
    long = [[size for _, size in tooth] for is_above, tooth in teeth if is_above]
    return [max(tooth) for tooth in long if len(tooth) >= LEAST_POINTS // 2]


def _steady_rate(times: Sequence[float], floor: Sequence[int], start: int) -> float | None:
    """Returns the rate if each quarter from `start` on rises, and the rise is not slowing much."""
    rates = _rates(times, floor, start, len(times) - 1)
    rate = statistics.median(rates)
    rise = rate * (times[-1] - times[start])
    if rise < LEAST_BYTES * 0.9 or min(rates) < rate * _STEADY or rates[-1] < rates[0] * _STEADY:
        return None
    earlier = next(place for place, t in enumerate(times) if t >= 2 * times[start] - times[-1])
    before = _rates(times, floor, earlier, start) if start - earlier >= _QUARTERS else [0]
    # A cache fills ever more slowly.
    is_filling = rates[-1] < statistics.median(before) * _STEADY
    return None if is_filling else rate


def _rates(times: Sequence[float], floor: Sequence[int], first: int, last: int) -> list[float]:
    edges = [first + (last - first) * quarter // _QUARTERS for quarter in range(_QUARTERS + 1)]
    pairs = itertools.pairwise(edges)
    return [(floor[b] - floor[a]) / max(times[b] - times[a], 1e-6) for a, b in pairs]


def _onset(times: Sequence[float], floor: Sequence[int], start: int, rate: float) -> int:
    """Returns the point from which the memory has risen at half of `rate` or more."""
    level = [size - rate / 2 * time for time, size in zip(times, floor, strict=True)]
    slack = rate * (times[-1] - times[start]) / 10
    best = min(range(start, (start + len(times)) // 2), key=level.__getitem__)
    for place in reversed(range(start)):
        if level[place] > level[best] + slack:
            break
        best = place if level[place] < level[best] else best
    return best
