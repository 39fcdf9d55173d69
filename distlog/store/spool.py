"""Appends a writer's events to its segments, one `os.write` each.

Nothing here blocks on a lock, so a signal handler or `__del__` may write in the middle of a write.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from time import time_ns
from typing import Any

from distlog.events.codec import (
    MAX_EVENT_BYTES,
    UNENCODABLE,
    Line,
    Payload,
    encode,
    encode_carefully,
    encode_lines,
    is_plain,
    size_limit,
)
from distlog.events.job import Log
from distlog.store import layout
from distlog.store.layout import BULK, ESSENTIAL, Writer

_MAX_SEGMENT_BYTES = 16 << 20
_ESSENTIAL_FLOOR_BYTES = 1 << 20


class _Lane:
    __slots__ = ("fd", "name", "number", "room", "taken", "torn")

    def __init__(self, name: str) -> None:
        self.name = name
        self.fd = self.number = -1
        self.room = self.taken = 0  # `taken` includes the room that is left
        self.torn = False

    @property
    def written(self) -> int:
        return self.taken - self.room


class Spool:
    def __init__(
        self,
        folder: Path,
        writer: Writer,
        share_bytes: int,
        secrets: Sequence[str] = (),
        on_drop: Callable[[OSError, int], None] = lambda error, seq: None,
    ) -> None:
        self.folder, self.writer = folder, writer
        self.share_bytes = share_bytes
        self.dropped = 0
        self._secrets = secrets
        self._encoded_secrets = [encode(s.encode(errors="replace").decode())[1:-1] for s in secrets]
        self._on_drop = on_drop
        self._next_seq = itertools.count().__next__
        self._last_seq = -1
        self._essential, self._bulk = _Lane(ESSENTIAL), _Lane(BULK)
        self._rotating = threading.RLock()

    def emit(self, payload: Payload, step: int | None = None, us: int | None = None) -> None:
        # A flood of errors, then of anything else, overflows into the lane that can be trimmed.
        lane = self._essential
        if payload.essential:
            has_room = lane.written < max(self.share_bytes // 4, _ESSENTIAL_FLOOR_BYTES)
        else:
            is_error = type(payload) is Log and payload.level in ("ERROR", "CRITICAL")
            has_room = is_error and lane.written < self.share_bytes // 16
        self.write(payload.kind, payload, step, is_plain(payload), lane if has_room else None, us)

    def write(
        self,
        kind: str,
        data: Any,
        step: int | None,
        plain: bool,
        lane: _Lane | None = None,
        us: int | None = None,
    ) -> None:
        """`plain` promises that `data` holds only what JSON has a form for, so no NaN."""
        self._last_seq = seq = self._next_seq()
        line = Line(seq, us or time_ns() // 1000, kind, data, step)
        try:
            text = encode_lines((line,)) if plain else b""
        except UNENCODABLE:
            text = b""
        for secret in self._encoded_secrets:
            if text.partition(secret)[1]:  # quicker than `in`
                text = b""
        length = len(text)
        if not length or (length > MAX_EVENT_BYTES and length > size_limit(data)):
            text = encode_carefully(line, self._secrets) + b"\n"
            length = len(text)
        if lane is None:
            lane = self._bulk
        try:
            if lane.room <= 0:
                self._make_room(lane)
            size = os.write(lane.fd, text)
            lane.room -= size
            if size < length:
                lane.torn, lane.room = True, 0
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            self.dropped += 1
            self._on_drop(error, line.seq)

    def skip(self, count: int) -> None:
        """A gap in the sequence numbers states that events were lost."""
        for _ in range(count):
            self._next_seq()

    def _make_room(self, lane: _Lane) -> None:
        # Another thread that is rotating leaves the old segment usable, unless there is none yet.
        locked = self._rotating.acquire(timeout=1 if lane.fd < 0 else 0)
        try:
            if lane.torn:
                os.write(lane.fd, b"\n")
                lane.torn = False
            if lane.fd < 0 or (locked and lane.room <= 0):
                self._rotate(lane)
        finally:
            if locked:
                self._rotating.release()

    def _rotate(self, lane: _Lane) -> None:
        number = lane.number + 1
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / self.writer.segment_name(lane.name, number)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if lane.fd < 0:
            lane.fd = fd
        else:
            # The number stays valid for a thread that is about to write to it.
            os.dup2(fd, lane.fd, inheritable=False)
            os.close(fd)
        room = segment_bytes(self.share_bytes)
        lane.number, lane.taken, lane.room = number, lane.written + room, room
        if lane is self._bulk:
            trim(self.folder, self.writer.rank, self.share_bytes)

    def reopen_if_deleted(self) -> int | None:
        """Starts new segments for any that are gone; returns how many events there were so far."""
        lanes = (self._essential, self._bulk)
        gone = [lane for lane in lanes if lane.fd >= 0 and not self._exists(lane)]
        if not gone:
            return None
        with self._rotating:
            for lane in gone:
                self._rotate(lane)
        return self._last_seq + 1

    def _exists(self, lane: _Lane) -> bool:
        try:
            return os.fstat(lane.fd).st_nlink > 0
        except OSError:  # NFS: a stale handle
            return False

    def move(self, folder: Path, writer: Writer) -> None:
        """Renames this writer's files, which stay open."""
        folder.mkdir(parents=True, exist_ok=True)
        for path in self.folder.glob(f"{self.writer.name}.*"):
            path.rename(folder / path.name.replace(self.writer.name, writer.name))
        self.folder, self.writer = folder, writer

    def close(self) -> None:
        for lane in (self._essential, self._bulk):
            if lane.fd >= 0:
                os.close(lane.fd)
            lane.fd, lane.room = -1, 0


def segment_bytes(share_bytes: int) -> int:
    return min(max(share_bytes // 8, 4096), _MAX_SEGMENT_BYTES)


def trim(folder: Path, rank: int | None, share_bytes: int) -> None:
    """Removes a rank's middle bulk segments until one more segment fits in its share."""
    owned = layout.segments(folder, f"-r{'x' if rank is None else rank}-")
    excess = sum(segment.size for segment in owned) + segment_bytes(share_bytes) - share_bytes
    bulk = [segment for segment in owned if segment.lane == BULK]
    last = {segment.writer: segment.number for segment in bulk}
    by_age = sorted(bulk, key=lambda segment: (segment.modified, segment.number))
    for segment in by_age[1:-2]:
        if excess > 0 and segment.number < last[segment.writer]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(segment.path)
            excess -= segment.size
