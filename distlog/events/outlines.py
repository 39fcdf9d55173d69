"""Joins consecutive events of a series into one coarser event that covers the same span."""

import collections
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from distlog.events.codec import Payload
from distlog.events.metrics import MetricValues, SeriesPart, Window
from distlog.events.timing import (
    MOST_LENGTHS,
    DeviceStep,
    StepWaits,
    TimeWindow,
    folded,
    thinned_pauses,
)

_MOST_TIMED_STEPS, _TIMED_PERIOD = 16, 512
Timed = TypeVar("Timed", StepWaits, DeviceStep)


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


def _join_times(earlier: TimeWindow, later: TimeWindow) -> TimeWindow:
    return TimeWindow(
        number=earlier.number,
        end_us=later.end_us,
        steps=earlier.steps + later.steps,
        spent_ms=[round(a + b, 3) for a, b in zip(earlier.spent_ms, later.spent_ms, strict=True)],
        lengths_ms=_joint_quantiles(earlier, later),
        longest_ms=max(earlier.longest_ms, later.longest_ms),
        phases_ms=_added(earlier.phases_ms, later.phases_ms),
        pipeline_ms=_added(earlier.pipeline_ms, later.pipeline_ms),
        pipeline_steps=earlier.pipeline_steps + later.pipeline_steps,
        samples=earlier.samples + later.samples,
        sampled=folded([*earlier.sampled, *later.sampled]),
        looks=earlier.looks + later.looks,
        waiting_looks=earlier.waiting_looks + later.waiting_looks,
        pauses=thinned_pauses(earlier.pauses + later.pauses),
        pauses_ms=_added(earlier.pauses_ms, later.pauses_ms),
        cpu_wait_ms=round(earlier.cpu_wait_ms + later.cpu_wait_ms, 3),
        workers_cpu_wait_ms=round(earlier.workers_cpu_wait_ms + later.workers_cpu_wait_ms, 3),
        waits=_thinned(earlier.waits + later.waits),
        device_steps=_thinned(earlier.device_steps + later.device_steps),
    )


def _added(earlier: dict[str, float], later: dict[str, float]) -> dict[str, float]:
    return {name: round(earlier.get(name, 0) + later.get(name, 0), 3) for name in earlier | later}


def _thinned(steps: list[Timed]) -> list[Timed]:
    """Keeps steps by their numbers alone, so that the ranks keep the same ones to compare."""
    kept = sorted(steps, key=lambda one: (one.step % _TIMED_PERIOD, -one.step))[:_MOST_TIMED_STEPS]
    return sorted(kept, key=lambda one: one.step)


def _joint_quantiles(*windows: TimeWindow) -> list[float]:
    weighed = sorted((ms, w.steps / len(w.lengths_ms)) for w in windows for ms in w.lengths_ms)
    count, steps = min(len(weighed), MOST_LENGTHS), sum(weight for _, weight in weighed)
    quantiles: list[float] = []
    passed = 0.0
    for length, weight in weighed:
        passed += weight
        while len(quantiles) < count and (len(quantiles) + 0.5) * steps / count <= passed:
            quantiles.append(length)
    return quantiles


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
    TimeWindow.kind: _join_times,
}
