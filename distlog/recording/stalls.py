"""Decides from progress records when ranks have stalled, and when they move again."""

import time

from distlog.events.job import RankState, Resumed, Stall

_SILENT_SECONDS = 3.0  # a live watchdog thread writes at least once a second


class StallWatch:
    def __init__(self, stall_seconds: float) -> None:
        self._limit = stall_seconds
        self._moved: dict[int, tuple[object, float]] = {}
        self._heard: dict[int, tuple[int, float]] = {}
        self._stalled: set[int] = set()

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
                if rank in self._stalled:
                    self._stalled.remove(rank)
                    events.append(Resumed(rank=rank, after="stall"))
            idle = now - self._moved[rank][1]
            if idle >= self._limit and rank not in self._stalled:
                self._stalled.add(rank)
                responsive = now - self._heard[rank][1] < min(_SILENT_SECONDS, idle * 0.9)
                events.append(
                    Stall(
                        rank=rank, idle_seconds=round(idle, 1), responsive=responsive, state=state
                    )
                )
        return events
