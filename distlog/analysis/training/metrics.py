"""Each rank's series of metrics, from its events and from what still waited when it ended."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from distlog.analysis.failures import endings
from distlog.analysis.record import Record
from distlog.events.metrics import AUTOMATIC, LOSS, MetricName, MetricValues, SeriesPart, Window

_Key = tuple[str, str, int, int]  # name, source, attempt and rank


class Series(msgspec.Struct, kw_only=True):
    name: str
    source: str
    attempt: int
    rank: int
    windows: list[Window]  # a single value is a window of one

    @property
    def points(self) -> list[tuple[int, float]]:
        return [(window.last_step, window.mean) for window in self.windows]


class Spread(NamedTuple):
    """Of all ranks' values in some steps."""

    step: int
    mean: float  # not finite if any value is not
    min: float
    max: float


def all_series(record: Record) -> list[Series]:
    """distlog's own first, then by name, attempt and rank."""
    parts: dict[_Key, list[SeriesPart]] = collections.defaultdict(list)
    for event in record.typed(MetricValues):
        for part in event.data.series:
            for rank in event.ranks:
                parts[part.name, part.source, event.attempt, rank].append(part)
    windows: dict[_Key, list[Window]] = collections.defaultdict(list)
    values: dict[_Key, int] = {}  # how many the rank had recorded
    for key, of_series in parts.items():
        for part in of_series:
            windows[key] += (added := part.all_windows())
            values[key] = part.serial + sum(window.values for window in added)
    for key, serial, window in _waiting(record):
        # A kill may come between a batch's event and the clearing of its values.
        if serial >= values.get(key, 0):
            windows[key].append(window)
            values[key] = serial + window.values
    sources = collections.defaultdict(set)
    for name, source, _, _ in windows:
        sources[name].add(source)
    found = [
        Series(
            name=name if source in AUTOMATIC or len(sources[name]) == 1 else f"{source}/{name}",
            source=source,
            attempt=attempt,
            rank=rank,
            windows=own,
        )
        for (name, source, attempt, rank), own in windows.items()
    ]
    order = {source: place for place, source in enumerate(AUTOMATIC)}
    return sorted(found, key=lambda s: (order.get(s.source, len(order)), s.name, s.attempt, s.rank))


def losses(record: Record, attempt: int) -> list[Series]:
    return [s for s in record.derived(all_series) if (s.source, s.attempt) == (LOSS, attempt)]


def by_name(series: Iterable[Series]) -> dict[str, list[Series]]:
    found = collections.defaultdict(list)
    for one in series:
        found[one.name].append(one)
    return found


def _waiting(record: Record) -> Iterator[tuple[_Key, int, Window]]:
    names = {
        (event.attempt, rank, event.data.number): (event.data.name, event.data.source)
        for event in record.typed(MetricName)
        for rank in event.ranks
    }
    for outcome in record.derived(endings.by_attempt) if names else ():
        attempt = outcome.attempt.number
        for rank, ending in outcome.ranks.items():
            if not (ending.state and record.has_series_of(rank)):
                continue
            single = [
                (one.number, one.serial, Window.of(one.step, one.us, one.value))
                for one in ending.state.metrics
            ]
            for number, serial, window in [*ending.state.open_windows, *single]:
                if named := names.get((attempt, rank, number)):
                    yield (*named, attempt, rank), serial, window


def across_ranks(series: Iterable[Series], most: int) -> list[Spread]:
    """In at most so many equal spans of steps. Each keeps its extremes, and so any spike."""
    windows = [window for one in series for window in one.windows]
    if not windows:
        return []
    first = min(window.last_step for window in windows)
    width = (max(window.last_step for window in windows) - first) // most + 1
    spans = collections.defaultdict(list)
    for window in windows:
        spans[(window.last_step - first) // width].append(window)
    return [_spread(own) for _, own in sorted(spans.items())]


def _spread(windows: list[Window]) -> Spread:
    finite = [window for window in windows if math.isfinite(window.mean)]
    low = min((window.min for window in finite), default=math.nan)
    high = max((window.max for window in finite), default=math.nan)
    if bad := [window for window in windows if not math.isfinite(window.mean)]:
        return Spread(min(window.first_step for window in bad), bad[0].mean, low, high)
    values = sum(window.values for window in windows)
    mean = sum(window.mean * (window.values / values) for window in windows)
    return Spread(max(window.last_step for window in windows), mean, low, high)


def wants_log_scale(low: float, high: float) -> bool:
    """Else one spike would flatten all the rest."""
    return low > 0 and high > 100 * low
