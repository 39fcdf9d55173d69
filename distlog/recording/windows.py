"""Turns a series' values into what is stored: each one at first, then windows of them."""

import itertools
import math
from collections.abc import Iterable

from distlog.events.metrics import WINDOW_STEPS, Point, SeriesPart, Window

WHOLE_STEPS = 1000
_STANDS_OUT = 2  # by so many times the range of the recent values
_MOST_EXACT = 4  # in a window; after those, a new level is no longer news


class Condenser:
    def __init__(self, name: str, source: str) -> None:
        self.open: Window | None = None  # the last window, to which later values may be added
        self.closed_values = 0
        self._name, self._source = name, source
        self._steps = 0
        self._last_step: int | None = None
        self._recent: list[float] = []
        self._was_finite = True

    def condense(self, points: list[Point], closing: bool) -> tuple[SeriesPart, bool]:
        """Returns what is complete, and whether a value stands out. `closing` completes all."""
        part = SeriesPart(name=self._name, source=self._source, serial=self.closed_values)
        is_notable = False
        for number, window in itertools.groupby(points, lambda point: point.step // WINDOW_STEPS):
            if self.open and self.open.last_step // WINDOW_STEPS != number:
                self._close(part, [])
            is_notable |= self._add_window(part, list(window))
        if closing:
            self._close(part, [])
        return part, is_notable

    def _add_window(self, part: SeriesPart, points: list[Point]) -> bool:
        low, high = min(self._recent, default=-math.inf), max(self._recent, default=math.inf)
        low, high = low - _STANDS_OUT * (high - low), high + _STANDS_OUT * (high - low)
        run: list[Point] = []
        exact = 0
        for point in points:
            is_finite, is_new_step = math.isfinite(point.value), point.step != self._last_step
            self._steps += is_new_step
            is_outside = is_finite and not low <= point.value <= high and exact < _MOST_EXACT
            if is_outside or is_finite != self._was_finite:
                self._close(part, run)
                part.points.append(point)
                self.closed_values += 1
                exact += 1
            else:
                if is_new_step and self._steps <= WHOLE_STEPS + 1:
                    self._close(part, run)
                run.append(point)
            self._was_finite, self._last_step = is_finite, point.step
        self._extend(run)
        self._recent = [*self._recent, *_finite(points)][-WINDOW_STEPS:]
        return exact > 0

    def _extend(self, run: list[Point]) -> None:
        """Moves the values into the open window."""
        if run:
            window = Window.of(*run[0]) if len(run) == 1 else _window_of(run)
            self.open = self.open.then(window) if self.open else window
            run.clear()

    def _close(self, part: SeriesPart, run: list[Point]) -> None:
        self._extend(run)
        if window := self.open:
            if window.values == 1:
                part.points.append(Point(window.last_step, window.us, window.mean))
            else:
                part.windows.append(window)
            self.closed_values += window.values
            self.open = None


def _finite(points: Iterable[Point]) -> list[float]:
    return [point.value for point in points if math.isfinite(point.value)]


def _window_of(run: list[Point]) -> Window:
    values = _finite(run) or [run[-1].value]
    mean = sum(value / len(values) for value in values)
    last = run[-1]
    return Window(run[0].step, last.step, last.us, len(run), mean, min(values), max(values))
