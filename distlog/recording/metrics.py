"""Keeps metrics until their batch is full. `add` runs in every step."""

import collections
import threading
from collections.abc import Callable
from time import time_ns

from distlog.events.codec import Payload
from distlog.events.job import Limit
from distlog.events.metrics import (
    LOSS,
    MetricName,
    MetricValues,
    NotableValues,
    OpenWindow,
    Point,
    SeriesPart,
)
from distlog.recording.hot.core import Core
from distlog.recording.windows import Condenser
from distlog.store.ring import MAX_SERIES, METRIC_SLOTS

_MAX_NAME_CHARACTERS = 200
_MAX_WAIT_US = 30_000_000  # other nodes see only events
_ESSENTIAL_EVENTS = 30


class LiveSeries:
    def __init__(self, number: int, name: str, source: str) -> None:
        self.number, self.name, self.source = number, name, source
        self.values = 0
        self.condenser = Condenser(name, source)
        self.last: float | None = None


class Metrics:
    def __init__(self, core: Core, emit: Callable[[Payload], None]) -> None:
        self.is_safe_to_wait = False  # once the ring is in a progress record
        self.save_windows: Callable[[list[OpenWindow]], None] = lambda windows: None
        self._core, self._emit = core, emit
        self._with_open_window: set[LiveSeries] = set()
        self._series: dict[tuple[str, str], LiveSeries] = {}
        self._waiting: collections.deque[tuple[LiveSeries, int, int, float]] = collections.deque()
        self._flushing = threading.Lock()
        self._due_us = time_ns() // 1000 + _MAX_WAIT_US
        self._notable = 0
        self._is_full = False

    def series(self, name: str, source: str) -> LiveSeries | None:
        """Returns None once there are too many, as when a script puts the step into the name."""
        key = (name[:_MAX_NAME_CHARACTERS], source)
        if key not in self._series and not self._is_full:
            self._is_full = len(self._series) == MAX_SERIES
            if self._is_full:
                self._emit(Limit(what=f"metrics with new names (beyond {MAX_SERIES:,})"))
            else:
                made = self._series[key] = LiveSeries(len(self._series), *key)
                if self.is_safe_to_wait:
                    self._emit(MetricName(number=made.number, name=made.name, source=source))
        return self._series.get(key)

    def source_of(self, name: str, sources: tuple[str, ...]) -> str | None:
        """Returns the one of these that has a series of this name."""
        for source in sources:
            if (name, source) in self._series:
                return source
        return None

    def let_wait(self, save_windows: Callable[[list[OpenWindow]], None]) -> None:
        self.is_safe_to_wait, self.save_windows = True, save_windows
        for made in list(self._series.values()):
            self._emit(MetricName(number=made.number, name=made.name, source=made.source))

    def add(self, series: LiveSeries | None, step: int, value: float) -> None:
        if series is None:
            return
        us, slot = time_ns() // 1000, len(self._waiting)
        if slot < METRIC_SLOTS:
            self._core.put_metric(slot, series.number, series.values, step, us, value)
        series.values += 1
        series.last = value
        self._waiting.append((series, step, us, value))
        if us > self._due_us or not self.is_safe_to_wait:
            self.flush()
        elif slot >= METRIC_SLOTS - 1:
            self._condense(closing=False)

    def add_if_changed(self, series: LiveSeries | None, step: int, value: float) -> None:
        if series and value != series.last:
            self.add(series, step, value)

    def flush(self) -> None:
        """Records all values so far."""
        if self._waiting or self._with_open_window:
            self._condense(closing=True)

    def _condense(self, closing: bool) -> None:
        """Empties the ring. Windows stay open, or many series would each get very short ones."""
        # Not blocking: a signal handler that logs a metric may have interrupted this method.
        if not self._flushing.acquire(blocking=False):
            return
        try:
            points: dict[LiveSeries, list[Point]] = collections.defaultdict(list)
            while self._waiting:
                series, *fields = self._waiting.popleft()
                points[series].append(Point._make(fields))
            changed = self._with_open_window.union(points) if closing else points
            in_order = sorted(changed, key=lambda series: series.number)
            self._record([one.condenser.condense(points[one], closing) for one in in_order])
            self._save_open_windows(self._with_open_window.union(points))
            self._core.clear_metrics()
            if closing:
                self._due_us = time_ns() // 1000 + _MAX_WAIT_US
        finally:
            self._flushing.release()

    def _record(self, parts: list[tuple[SeriesPart, bool]]) -> None:
        is_notable = any(notable and part.source == LOSS for part, notable in parts)
        self._notable += is_notable
        kind = NotableValues if is_notable and self._notable <= _ESSENTIAL_EVENTS else MetricValues
        if complete := [part for part, _ in parts if part.points or part.windows]:
            self._emit(kind(series=complete))

    def _save_open_windows(self, candidates: set[LiveSeries]) -> None:
        windows = {
            series: OpenWindow(series.number, series.condenser.closed_values, window)
            for series in candidates
            if (window := series.condenser.open)
        }
        self._with_open_window = set(windows)
        self.save_windows(list(windows.values()))
