"""The log of a job that is still running."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from distlog.analysis.clocks import ClockOffsets
from distlog.events.job import Clock, End, Node
from distlog.merge.lines import LOG_KINDS, Entry, group_alike, join_group
from distlog.store.reader import Follower

_LINES_PER_POLL = 50_000
_HOLD_SECONDS = 0.7  # for the other nodes' copy of a line to arrive


class LiveLog:
    """A running job's lines, each held back a moment so that it can fold with its peers'."""

    def __init__(
        self, run: Path, ranks: Iterable[int] = (), wanted: Callable[[Entry], bool] = bool
    ) -> None:
        self.has_ended = False
        self.shown_until = 0.0
        self._clocks = ClockOffsets()
        self._wanted = wanted
        self._follower, self._ranks = Follower(run), set(ranks)
        self._held: list[Entry] = []
        self._arrived: dict[int, float] = {}  # by the entry's id

    def poll(self, ending: bool = False) -> list[Entry]:
        now, new = time.monotonic(), list(itertools.islice(self._read(), _LINES_PER_POLL))
        self._arrived |= {id(entry): now for entry in new}
        groups = group_alike(sorted(self._held + new, key=lambda entry: entry.time))
        # All up to the last that is due, which keeps each rank's order and starves no line.
        due = [
            number
            for number, group in enumerate(groups, start=1)
            if ending or now - min(self._arrived[id(entry)] for entry in group) >= _HOLD_SECONDS
        ]
        shown, waiting = groups[: max(due, default=0)], groups[max(due, default=0) :]
        self._held = [entry for group in waiting for entry in group]
        self._arrived = {id(entry): self._arrived[id(entry)] for entry in self._held}
        self.shown_until = max([self.shown_until, *(e.time for group in shown for e in group)])
        return [join_group(group) for group in shown]

    def _read(self) -> Iterator[Entry]:
        for writer, line in self._follower.poll():
            self.has_ended |= line.kind == End.kind
            if line.kind in (Clock.kind, Node.kind):
                kind: Any = Clock if line.kind == Clock.kind else Node
                with contextlib.suppress(msgspec.ValidationError):
                    self._clocks.add(writer.attempt, msgspec.convert(line.data, kind))
            elif line.kind in LOG_KINDS and (not self._ranks or writer.rank in self._ranks):
                ranks = [] if writer.rank is None else [writer.rank]
                at = line.us / 1e6 + self._clocks.seconds(writer.attempt, writer.rank)
                entry = Entry.of(at, writer.attempt, ranks, line.step, line.kind, line.data)
                if self._wanted(entry):
                    yield entry
