"""Decides how many bytes a rank may keep, and which of its segments go when it has more."""

import errno
import os
import shutil
from pathlib import Path

from distlog.interruptions import ignoring
from distlog.store import layout
from distlog.store.files import read_bounded, replace_file
from distlog.store.layout import BULK, DETAIL, Segment

# A run takes at most a tenth of a disk's free space. Its spools get a third of that tenth, since
# the merge's files and kept tensors need room too.
_SPOOLS_PART_OF_FREE = 1 / 30
_LAST_BYTES = 1 << 20  # of a disk; they are the job's
_SEGMENTS_IN_A_SHARE = 16
_SMALLEST_SEGMENT_BYTES, _LARGEST_SEGMENT_BYTES = 4096, 16 << 20
_FREE_AT_HOME = "free-at-home"


def free_bytes(run: Path) -> int:
    """Returns what is free for a run. A staged run has to fit on the disk it is copied to, too."""
    free = shutil.disk_usage(run).free
    note = os.path.join(run, _FREE_AT_HOME)
    if os.access(note, os.F_OK):  # most runs have none, and an error would cost more than the rest
        with ignoring(OSError, ValueError):
            return min(free, int(read_bounded(note, 32)))
    return free


def note_free_at_home(staged_run: Path, home: Path) -> None:
    """Tells the ranks how much is free on the network disk, which they must not touch."""
    replace_file(staged_run / _FREE_AT_HOME, b"%d" % shutil.disk_usage(home).free)


def room_bytes(run: Path) -> int:
    """Returns how much of its disk the run's spools may take. It raises if that is nothing."""
    free = free_bytes(run)
    if free < _LAST_BYTES:
        raise OSError(errno.ENOSPC, "its disk is nearly full")
    return int(free * _SPOOLS_PART_OF_FREE)


def segment_bytes(share_bytes: int) -> int:
    size = share_bytes // _SEGMENTS_IN_A_SHARE
    return min(max(size, _SMALLEST_SEGMENT_BYTES), _LARGEST_SEGMENT_BYTES)


def trim(folder: Path, rank: int | None, share_bytes: int) -> None:
    """Removes a rank's lines, and then its series' detail, until two more segments fit."""
    segments = layout.segments(folder, f"-r{'x' if rank is None else rank}-")
    excess = sum(one.size for one in segments) + 2 * segment_bytes(share_bytes) - share_bytes
    for segment in [*_spare_lines(segments, share_bytes), *_spare_detail(segments)]:
        if excess <= 0:
            break
        with ignoring(FileNotFoundError):
            os.unlink(segment.path)
        excess -= segment.size


def _spare_lines(segments: list[Segment], share_bytes: int) -> list[Segment]:
    """The rank's first and last lines stay, and so does the segment that each process writes to."""
    lines = _oldest_first(segments, BULK)
    last = {segment.writer: segment.number for segment in lines}
    # The first segment is too large to keep if the share has shrunk since it was written.
    keeps_first = bool(lines) and lines[0].size <= share_bytes // 4
    middle = lines[1:-2] if keeps_first else [*lines[:1], *lines[1:-2]]
    return [segment for segment in middle if segment.number < last[segment.writer]]


def _spare_detail(segments: list[Segment]) -> list[Segment]:
    """Each process keeps two segments. One of them begins with outlines of all that came before."""
    detail = _oldest_first(segments, DETAIL)
    last = {segment.writer: segment.number for segment in detail}
    return [segment for segment in detail if segment.number < last[segment.writer] - 1]


def _oldest_first(segments: list[Segment], lane: str) -> list[Segment]:
    in_lane = (segment for segment in segments if segment.lane == lane)
    return sorted(in_lane, key=lambda segment: (segment.modified, segment.number))
