"""Reads a part of a run straight from its spools, for a reader that cannot wait for the merge."""

import collections
import enum
from collections.abc import Iterator
from typing import NamedTuple

from distlog.events.timing import MemorySeries, TimeWindow
from distlog.merge.spools import Spools
from distlog.store.layout import BULK, DETAIL, ESSENTIAL, SERIES, Segment, Writer
from distlog.store.reader import read_blocks

_SHORTEST_END_BYTES = 4 << 10
# `top` needs each rank's last times and memory, even where other lines fill its end.
_SERIES_KINDS = tuple(f':"{kind.kind}"'.encode() for kind in (TimeWindow, MemorySeries))
_LATEST_EVENTS = 2
_SEARCHED_BYTES = 16 << 10
# These series begin in the essential lane, and are most of it. Beyond this size, only their ends
# are read there too.
_ESSENTIAL_BYTES = 64 << 20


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
    Extent.ESSENTIAL: _Room((), all_bytes=0, lane_bytes=0),
}


# What stands before this in a line is its writer's own, and the rest may be equal on many ranks.
KIND = b'"kind"'
Line = tuple[bytes, bytes, bytes]  # cut at KIND


def read(spools: Spools, extent: Extent) -> Iterator[tuple[Writer, list[Line]]]:
    """Yields the lines of each segment that the extent covers."""
    essential = [segment for segment in spools.segments if segment.lane == ESSENTIAL]
    is_crowded = sum(segment.size for segment in essential) > _ESSENTIAL_BYTES
    for segment in essential:
        for block in read_blocks(segment.path):
            lines = _lines(block)
            if is_crowded and (latest := _latest(block)):
                lines = [line for line in lines if not line[2].startswith(_SERIES_KINDS)] + latest
            yield segment.writer, lines
    for segment, size in _ends(spools.segments, _ROOMS[extent]):
        yield segment.writer, _end_of(segment, size)
    for name, content in spools.unfinished.items():
        if (writer := Writer.of(name)) and writer.is_possible:
            yield writer, _lines(content)


def _ends(segments: list[Segment], allowed: _Room) -> Iterator[tuple[Segment, int]]:
    """Yields the latest segments of each rank's lanes, each with how much of it may be read."""
    lanes = collections.defaultdict(list)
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
            yield segment, room
            room -= max(segment.size, _SHORTEST_END_BYTES)


def _end_of(segment: Segment, size: int) -> list[Line]:
    start = max(segment.size - size - _SEARCHED_BYTES, 0)
    content = b"".join(read_blocks(segment.path, start))[: segment.size - start]
    if segment.size <= size:
        return _lines(content)
    first = content.find(b"\n") + 1 if start else 0
    last = content.find(b"\n", segment.size - size - start) + 1 or len(content)
    return _latest(content[first:last]) + _lines(content[last:])


def _lines(block: bytes) -> list[Line]:
    return [line.partition(KIND) for line in block.split(b"\n") if line]


def _latest(block: bytes) -> list[Line]:
    found: list[Line] = []
    for kind in _SERIES_KINDS:
        start = len(block)
        for _ in range(_LATEST_EVENTS):
            if (at := block.rfind(KIND + kind, 0, start)) < 0:
                break
            start, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at) + 1 or len(block)
            found[:0] = _lines(block[start:end])
    return found
