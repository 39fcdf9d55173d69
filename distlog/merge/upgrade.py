"""Turns a run of format 1 or 2 into today's as it is read. No other reader knows those formats.

The run's own files stay as they were written, and so do the events that a user is shown.
"""

import contextlib
from pathlib import Path

from distlog.events.job import Abilities
from distlog.store import layout, shared
from distlog.store.layout import ESSENTIAL, Segment
from distlog.store.reader import DAMAGE, read_lines

_ABILITIES_BY_NAME = {
    "torchrun": Abilities(
        sees_exit_codes=True, names_the_run=True, runs_node_process=True, restarts_ranks=True
    ),
    "spawn": Abilities(sees_exit_codes=True),
}


def abilities(launcher: str, recorded: Abilities | None) -> Abilities | None:
    """Format 1 recorded a launcher's name alone."""
    return recorded or _ABILITIES_BY_NAME.get(launcher)


def segments(format: int, stored: list[Segment], shared_folder: Path) -> list[Segment]:
    """In format 1 each rank's spool had the whole plan. Now plans go to shared files."""
    if format > 1:
        return stored
    shared_folder.mkdir(parents=True)
    return [_with_stubs(segment, shared_folder) for segment in stored]


def _with_stubs(segment: Segment, folder: Path) -> Segment:
    if segment.lane != ESSENTIAL or segment.size < shared.LEAST_BYTES:
        return segment
    with open(folder / segment.name, "wb") as copy:
        for text in read_lines(segment.path):
            if len(text) >= shared.LEAST_BYTES:
                with contextlib.suppress(*DAMAGE, KeyError):
                    text, _ = shared.keep(folder, text)
            copy.write(text)
        return segment._replace(path=copy.name, size=copy.tell())


def trimmed_lanes(format: int, stored: list[Segment]) -> dict[str, list[str]]:
    """Up to format 2, series shared a lane with the log, so what the budget removed is a loss."""
    return layout.lanes_with_gaps(stored) if format > 2 else {}
