"""Records the steps at which a rank's calls differ from those of the step before.

Changes wait for their batch only while the ring still holds their steps, so none is lost.
"""

import collections
from collections.abc import Callable

from distlog.events.collectives import UNKNOWN_PATTERN, FrequentPatterns, Patterns
from distlog.recording.hot.core import Core
from distlog.store import ring

_ESSENTIAL_EVENTS = 200
_MAX_PATTERNS, _MAX_CALLS, _MAX_BATCH = 500, 20_000, 1000


class PatternLog:
    __slots__ = ("__dict__", "of_step")  # for the core in C

    def __init__(self, core: Core, emit: Callable[[Patterns], None]) -> None:
        self.of_step: list[int] = []  # the sites of this step's calls
        self._core, self._emit = core, emit
        self._previous: list[int] | None = None
        self._numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self._changes: list[tuple[int, int]] = []
        self._new: dict[str, list[tuple[int, int]]] = {}
        self._events = self._due_at = 0
        self._is_cut = False

    def limit(self) -> None:
        """Cuts the pattern short, since it would grow for ever in a job with no steps."""
        if len(self.of_step) > _MAX_CALLS:
            self.of_step, self._is_cut = [], True

    def end_step(self, step: int | None) -> None:
        sites, self.of_step = self.of_step, []
        if step is not None and (sites != self._previous or self._is_cut):
            if not self._changes:
                self._due_at = self._core.serial + ring.SLOTS // 4
            self._changes.append((step, UNKNOWN_PATTERN if self._is_cut else self._number(sites)))
            self._previous = None if self._is_cut else sites
        self._is_cut = False
        if self._changes and self._is_due(len(sites)):
            self.flush()

    def _is_due(self, calls_per_step: int) -> bool:
        is_pressing = self._core.serial + calls_per_step >= self._due_at
        is_cheap = self._events < ring.PROMPT_PATTERN_EVENTS
        return is_pressing or is_cheap or len(self._changes) >= _MAX_BATCH

    def flush(self) -> None:
        if self._changes:
            is_essential = self._new or self._events < _ESSENTIAL_EVENTS
            kind = Patterns if is_essential else FrequentPatterns
            event = kind(serial=self._events, changes=self._changes, new=self._new)
            self._changes, self._new, self._events = [], {}, self._events + 1
            self._core.set_pattern_events(self._events)
            self._emit(event)

    def _number(self, sites: list[int]) -> int:
        counts = tuple(collections.Counter(sites).items())
        if counts not in self._numbers and len(self._numbers) < _MAX_PATTERNS:
            self._new[str(len(self._numbers))] = list(counts)
            self._numbers[counts] = len(self._numbers)
        return self._numbers.get(counts, UNKNOWN_PATTERN)
