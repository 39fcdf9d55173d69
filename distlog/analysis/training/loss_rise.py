"""Describes a loss that has risen above its lowest level, and has stayed there up to its end."""

import itertools
import math
import statistics
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.analysis.training.metrics import Metric, Spread, across_ranks
from distlog.merge.database import literal

_MOST_POINTS = 4000
_MOST_SMOOTHED = 12  # points on each side of a running median
_LEAST_POINTS = 3
# A spike is over sooner than a quarter of the training before it, kept between these two.
LEAST_STEPS, _ENOUGH_STEPS = 20, 2000
_NOISE_MARGIN = 4  # in standard deviations of the steps around the lowest level
# By chance, so many of the points before a rise lie below its level once in a thousand times.
_LOWER_POINTS, _COMPARED_POINTS = 24, 30


class Rise(NamedTuple):
    step: int  # the first after the loss left its lowest level
    start: float  # the highest level before the lowest
    low: float
    near_low: float  # it has been above this since `step`
    level: float  # this and the next are the median and the lower quartile at the end
    floor: float
    last_step: int  # with a finite loss
    is_recovering: bool
    overflow_step: int | None  # from which the loss is never finite again
    since: list[Spread]  # the smoothed loss from `step` on

    def first_step_above(self, value: float) -> float:
        return next((point.step for point in self.since if point.mean > value), math.inf)


def curve_of(record: Record, metric: Metric) -> list[Spread]:
    """Returns the mean of the ranks, in at most a few thousand points."""
    where = f"name = {literal(metric.name)} AND attempt = {metric.attempt}"
    return across_ranks(record, _MOST_POINTS, where)[metric.name, metric.attempt]


def rise_of(curve: list[Spread], first: float) -> Rise | None:
    """`first` is the loss's first value, which the first point of a long curve blurs."""
    points = [point for point in curve if math.isfinite(point.mean)]
    if len(points) <= _LEAST_POINTS:
        return None
    overflow = next((point.step for point in curve if point.step > points[-1].step), None)
    values = [point.mean for point in points]
    reach = min(len(values) // 40 + 1, _MOST_SMOOTHED)
    smooth = _running_median(values, reach)
    lowest = min(range(len(smooth)), key=smooth.__getitem__)
    low = smooth[lowest]
    start = max(*values[:2], *smooth[: lowest + 1], _or(first, low))
    noise = _noise(values[max(lowest - 4 * reach - 8, 0) : lowest + 1])
    near_low = low + max((start - low) / 10, abs(low) / 10, noise)
    onset = 1 + max(place for place, value in enumerate(smooth) if value <= near_low)
    risen = values[onset:]
    if len(risen) < _LEAST_POINTS:
        return None
    step, last_step = points[onset - 1].step + 1, points[-1].step
    needed = min(max((step - points[0].step) / 4, LEAST_STEPS), _ENOUGH_STEPS)
    if overflow is None and last_step - points[onset].step < needed:
        return None
    ending = sorted(risen[-max(len(risen) // 3, 1) :])
    level, floor = statistics.median_high(ending), ending[len(ending) // 4]
    if floor <= near_low or level - low <= _NOISE_MARGIN * noise:
        return None
    if overflow is None and _is_only_noise(values[:onset], risen, level, near_low):
        return None
    since = [p._replace(mean=v) for p, v in zip(points[onset:], smooth[onset:], strict=True)]
    is_recovering = overflow is None and _is_falling(risen, low)
    return Rise(step, start, low, near_low, level, floor, last_step, is_recovering, overflow, since)


def _or(value: float, otherwise: float) -> float:
    return value if math.isfinite(value) else otherwise


def _running_median(values: list[float], reach: int) -> list[float]:
    """The first windows are short, or they would hide a loss that rises from the start."""
    windows = (
        values[max(at - reach, 0) : at + min(reach, max(at, 1)) + 1] for at in range(len(values))
    )
    return [statistics.median_high(window) for window in windows]


def _noise(values: list[float]) -> float:
    """Estimates the standard deviation from neighbours' differences, which a trend hardly moves."""
    changes = [abs(later - earlier) for earlier, later in itertools.pairwise(values)]
    return statistics.median_low(changes) if changes else 0.0


def _is_only_noise(before: list[float], risen: list[float], level: float, near_low: float) -> bool:
    """Says whether the lowest level was a few lucky values of a loss that swings widely."""
    was_lower = sum(value < level for value in before[-_COMPARED_POINTS:]) >= _LOWER_POINTS
    has_returned = min(risen[len(risen) // 4 :]) <= near_low
    swings_as_far = level - near_low <= _NOISE_MARGIN * _noise(risen)
    return not was_lower and has_returned and swings_as_far


def _is_falling(values: list[float], low: float) -> bool:
    """Says whether the last third is clearly below the middle third, or goes on with its fall."""
    third = len(values) // 3
    thirds = values[:third], values[third:-third], values[-third:]
    early, middle, late = map(statistics.median_high, thirds)
    error = 3 * _noise(values[third:]) / math.sqrt(third)
    # A peak that settles on a high level has not recovered, so the fall must still go on.
    goes_on = early > middle and middle - late > max((middle - low) / 50, error / 3)
    return goes_on or middle - late > max((middle - low) / 10, error)
