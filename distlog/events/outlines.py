"""Joins consecutive events of a series into one coarser event that covers the same span."""

import collections
import math
from collections.abc import Callable
from typing import Any, ClassVar

from distlog.events.codec import Payload
from distlog.events.job import Steps
from distlog.events.metrics import MetricValues, SeriesPart, Window
from distlog.events.timing import Sampled, TimeWindow

_MOST_LENGTHS, _MOST_LINES = 20, 12


class Outline(Payload, kw_only=True):
    """Stands for a writer's events of one kind, in case the byte budget removes any of them.

    The merge keeps either those events or `data`, so no reader sees this kind.
    """

    kind: ClassVar[str] = "job.outline"
    of_kind: str
    first_seq: int
    last_seq: int
    events: int
    data: Any


def _join_steps(earlier: Steps, later: Steps) -> Steps:
    phases = earlier.phases_ms | later.phases_ms
    return Steps(
        count=earlier.count + later.count,
        total_ms=round(earlier.total_ms + later.total_ms, 3),
        max_ms=max(earlier.max_ms, later.max_ms),
        phases_ms={
            name: round(earlier.phases_ms.get(name, 0) + later.phases_ms.get(name, 0), 3)
            for name in phases
        },
    )


def _join_times(earlier: TimeWindow, later: TimeWindow) -> TimeWindow:
    return TimeWindow(
        number=earlier.number,
        end_us=later.end_us,
        steps=earlier.steps + later.steps,
        spent_ms=_added(earlier.spent_ms, later.spent_ms),
        lengths_ms=_joint_quantiles(earlier, later),
        samples=earlier.samples + later.samples,
        sampled=_joint_samples([*earlier.sampled, *later.sampled]),
        device_ms=_added(earlier.device_ms, later.device_ms),
    )


def _added(earlier: list[float], later: list[float]) -> list[float]:
    if not (earlier and later):
        return earlier or later
    return [round(a + b, 3) for a, b in zip(earlier, later, strict=True)]


def _joint_quantiles(*windows: TimeWindow) -> list[float]:
    weighed = sorted((ms, w.steps / len(w.lengths_ms)) for w in windows for ms in w.lengths_ms)
    count, steps = min(len(weighed), _MOST_LENGTHS), sum(weight for _, weight in weighed)
    quantiles: list[float] = []
    passed = 0.0
    for length, weight in weighed:
        passed += weight
        while len(quantiles) < count and (len(quantiles) + 0.5) * steps / count <= passed:
            quantiles.append(length)
    return quantiles


def _joint_samples(samples: list[Sampled]) -> list[Sampled]:
    """The rarer lines lose their name, and keep their part."""
    ms_by_line: dict[str, float] = collections.defaultdict(float)
    for sample in samples:
        ms_by_line[sample.line] += sample.ms
    named = sorted(ms_by_line, key=ms_by_line.__getitem__, reverse=True)[:_MOST_LINES]
    totals: dict[tuple[int, int, str], tuple[int, float]] = {}
    for sample in samples:
        key = sample.measured, sample.told, sample.line if sample.line in named else ""
        looks, ms = totals.get(key, (0, 0.0))
        totals[key] = looks + sample.looks, round(ms + sample.ms, 1)
    return [Sampled(*key, *total) for key, total in totals.items()]


def _join_metrics(earlier: MetricValues, later: MetricValues) -> MetricValues:
    parts = collections.defaultdict(list)
    for part in [*earlier.series, *later.series]:
        parts[part.name, part.source].append(part)
    return MetricValues(series=[_join_parts(of_series) for of_series in parts.values()])


def _join_parts(parts: list[SeriesPart]) -> SeriesPart:
    """Makes one window of the finite values, and one of the others."""
    joined: dict[bool, Window] = {}
    for part in parts:
        for window in part.all_windows():
            is_finite = math.isfinite(window.mean)
            joined[is_finite] = joined[is_finite].then(window) if is_finite in joined else window
    first = parts[0]
    windows = list(joined.values())
    return SeriesPart(name=first.name, source=first.source, serial=first.serial, windows=windows)


# The other kinds are samples, and a coarser series of those is simply fewer of them.
JOINS: dict[str, Callable[[Any, Any], Payload]] = {
    MetricValues.kind: _join_metrics,
    Steps.kind: _join_steps,
    TimeWindow.kind: _join_times,
}
