"""Chooses the part of a run that is merged when a reader cannot wait for the whole."""

import collections
import contextlib
import enum
from pathlib import Path
from typing import NamedTuple

from distlog.events.timing import MemorySeries, TimeWindow
from distlog.store.layout import BULK, DETAIL, ESSENTIAL, SERIES, Segment

_SHORTEST_END_BYTES = 4 << 10
# `top` needs each rank's last times and memory, even where other lines fill its end.
_LATEST = [f'"kind":"{kind.kind}"'.encode() for kind in (TimeWindow, MemorySeries)]
_SEARCHED_BYTES = 16 << 10


class Extent(enum.Enum):
    """An extent says how much of a run is read. Each one has all ranks."""

    WHOLE = enum.auto()
    ENDS = enum.auto()  # the essential lane, and the end of each rank's other lanes
    RECENT = enum.auto()  # likewise, with longer ends and with no log lines
    ESSENTIAL = enum.auto()


class _Room(NamedTuple):
    lanes: tuple[str, ...]
    all_bytes: int
    lane_bytes: int


_ROOMS = {
    Extent.ENDS: _Room((SERIES, DETAIL, BULK), all_bytes=4 << 20, lane_bytes=256 << 10),
    Extent.RECENT: _Room((SERIES, DETAIL), all_bytes=64 << 20, lane_bytes=1 << 20),
}


def of(segments: list[Segment], extent: Extent, scratch: Path) -> list[Segment]:
    chosen = [segment for segment in segments if segment.lane == ESSENTIAL]
    if extent is Extent.ESSENTIAL:
        return chosen
    allowed, lanes = _ROOMS[extent], collections.defaultdict(list)
    for segment in segments:
        if segment.lane in allowed.lanes:
            writer = segment.writer
            source = writer.name if writer.rank is None else writer.rank  # each node has its own
            lanes[writer.attempt, source, segment.lane].append(segment)
    share = allowed.all_bytes // max(len(lanes), 1)
    for lane in lanes.values():
        room = max(min(share, allowed.lane_bytes), _SHORTEST_END_BYTES)
        for segment in sorted(lane, key=lambda s: (s.modified, s.number), reverse=True):
            if room <= 0:
                break
            with contextlib.suppress(FileNotFoundError):  # trimmed meanwhile
                chosen.append(segment if segment.size <= room else _end_of(segment, room, scratch))
            room -= max(segment.size, _SHORTEST_END_BYTES)
    return chosen


def _end_of(segment: Segment, size: int, scratch: Path) -> Segment:
    with open(segment.path, "rb") as file:
        start = file.seek(max(segment.size - size - _SEARCHED_BYTES, 0))
        content = file.read(segment.size - start)
    earlier, last = content[:-size], content[-size:]
    rest_of_line, newline, last = last.partition(b"\n")
    whole_lines = (earlier + rest_of_line + newline).splitlines(keepends=True)[bool(start) :]
    latest = [line for mark in _LATEST for line in [x for x in whole_lines if mark in x][-2:]]
    lines = b"".join(latest) + last
    (copy := scratch / f"end-of-{segment.name}").write_bytes(lines)
    return segment._replace(path=str(copy), size=len(lines))
