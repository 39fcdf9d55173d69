"""Finds the step after which a recorded run saved a file.

This waits for the disk, so its caller decides whether it can afford that.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from distlog.events.timing import SAVE, Checkpoint
from distlog.interruptions import ignoring
from distlog.store import layout
from distlog.store.reader import parse_line, read_lines
from distlog.store.saved_files import Stamp

FILE_TIME_SLACK_NS = 2e9  # a file server may set the time anew when the file is flushed
_MAX_RUNS = 200
_CLOCK_SLACK_SECONDS = 60
_MARK = f'"kind":"{Checkpoint.kind}"'.encode()


def step_of_save(directories: list[str], path: str, stamp: Stamp) -> int | None:
    """Looks at rank 0's saves in these directories of runs, the newest run first."""
    written = (stamp.modified_ns or 0) / 1e9
    for run in (run for directory in directories for run in _runs(directory)):
        with ignoring(OSError, msgspec.ValidationError):  # another user's run, or a damaged one
            for step, save in reversed(list(_saves(run, written - _CLOCK_SLACK_SECONDS))):
                if _is_same_file(save, path, stamp):
                    return step
    return None


def _runs(directory: str) -> list[Path]:
    names = reversed(layout.run_ids_in(directory))
    return [Path(directory, name) for name in names][:_MAX_RUNS]


def _saves(run: Path, since: float) -> Iterator[tuple[int | None, Checkpoint]]:
    segments = [one for one in layout.run_segments(run, "-r0-") if one.lane == layout.ESSENTIAL]
    for segment in sorted(segments, key=lambda one: one.modified):
        if segment.modified >= since:
            for text in read_lines(segment.path):
                if _MARK in text and (line := parse_line(text)):
                    yield line.step, msgspec.convert(line.data, Checkpoint)


def _is_same_file(save: Checkpoint, path: str, stamp: Stamp) -> bool:
    if save.op != SAVE or save.error or not (save.modified_ns and stamp.modified_ns):
        return False
    slack_ns = FILE_TIME_SLACK_NS if save.path == path else 1
    is_as_old = abs(save.modified_ns - stamp.modified_ns) < slack_ns
    return is_as_old and stamp.size_bytes in (None, save.size_bytes)  # a folder has no size
