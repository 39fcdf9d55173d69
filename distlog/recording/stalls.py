"""Decides from progress records when ranks have stalled, and when they move again."""

import collections
import time

from distlog.events.job import Pause, RankState, Resumed, Stall

_SILENT_SECONDS = 3.0  # a live watchdog thread writes at least once a second
_PAUSE_SECONDS = 3.0
_FREE_PAUSES, _SECONDS_PER_PAUSE = 20, 60  # in a job of slow steps, each step is a pause


class StallWatch:
    def __init__(self, stall_seconds: float, report_pauses: bool = False) -> None:
        self._limit = stall_seconds
        self._began = time.monotonic()
        self._moved: dict[int, tuple[object, float]] = {}
        self._heard: dict[int, tuple[int, float]] = {}
        self._told: dict[int, list[str]] = {}  # since the rank last moved
        self._pauses = collections.Counter[int]()
        self._report_pauses = report_pauses

    def check(self, states: dict[int, RankState]) -> list[Stall | Resumed]:
        now = time.monotonic()
        events: list[Stall | Resumed] = []
        for rank, state in states.items():
            if not state.snapshot:
                continue
            counts = state.snapshot.collectives
            position = (state.beats, counts and (counts.enqueued, counts.completed))
            if self._heard.get(rank, (None,))[0] != state.snapshot.us:
                self._heard[rank] = state.snapshot.us, now
            if self._moved.get(rank, (None,))[0] != position:
                self._moved[rank] = position, now
                events += [Resumed(rank=rank, after=what) for what in self._told.get(rank, ())]
                self._told[rank] = []
            idle = now - self._moved[rank][1]
            if kind := self._due(rank, idle, now):
                responsive = now - self._heard[rank][1] < min(_SILENT_SECONDS, idle * 0.9)
                events.append(
                    kind(rank=rank, idle_seconds=round(idle, 1), responsive=responsive, state=state)
                )
        return events

    def _due(self, rank: int, idle: float, now: float) -> type[Stall] | None:
        told = self._told[rank]
        if idle >= self._limit and "stall" not in told:
            told.append("stall")
            return Stall
        allowed = _FREE_PAUSES + (now - self._began) / _SECONDS_PER_PAUSE
        wanted = self._report_pauses and self._pauses[rank] < allowed
        if wanted and idle >= _PAUSE_SECONDS and not told:
            told.append("pause")
            self._pauses[rank] += 1
            return Pause
        return None
