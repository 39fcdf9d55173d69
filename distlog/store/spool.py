"""Appends a writer's events to its segments, one `os.write` each.

Nothing here blocks on a lock, so a signal handler or `__del__` may write in the middle of a write.
"""

import errno
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from time import time_ns
from typing import Any

from distlog.events.codec import (
    MAX_EVENT_BYTES,
    UNENCODABLE,
    Line,
    Payload,
    encode_carefully,
    encode_lines,
    is_plain,
    size_limit,
)
from distlog.events.job import Interrupted, Log, Steps
from distlog.events.secrets import Secrets
from distlog.events.timing import MemorySeries, TimeWindow
from distlog.interruptions import ignoring, pass_on
from distlog.store import layout, shared
from distlog.store.descriptors import Descriptor
from distlog.store.files import replacing
from distlog.store.layout import BULK, ESSENTIAL, Writer

_MAX_SEGMENT_BYTES = 16 << 20
_ESSENTIAL_FLOOR_BYTES = 1 << 20
# A verdict reads the whole essential lane of all ranks, and has to be quick. So errors and times,
# which it needs too, go there only until the lane holds these parts of a rank's share.
_ERRORS_PART, _TIMES_PART, _FAVOURED_BYTES = 1 / 16, 1 / 128, 4 << 20
_TIMES = (Steps, TimeWindow, MemorySeries)


class _Lane:
    __slots__ = ("fd", "file", "name", "number", "position", "room", "taken", "torn")

    def __init__(self, name: str) -> None:
        self.name = name
        self.file: Descriptor | None = None
        self.fd = self.number = -1
        self.position = -1  # where the last write left the descriptor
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
        secrets: Secrets | None = None,
        on_drop: Callable[[OSError, int], None] = lambda error, seq: None,
    ) -> None:
        self.folder, self.writer = folder, writer
        self.share_bytes = share_bytes
        self.dropped = 0
        self.secrets = secrets or Secrets()
        self._on_drop = on_drop
        self._last_seq = -1
        self._essential, self._bulk = _Lane(ESSENTIAL), _Lane(BULK)
        self._rotating = threading.RLock()
        self._shared_names: set[str] = set()

    def emit(self, payload: Payload, step: int | None = None, us: int | None = None) -> None:
        # A flood of errors, then of anything else, overflows into the lane that can be trimmed.
        lane = self._essential
        if payload.essential:
            has_room = lane.written < max(self.share_bytes // 4, _ESSENTIAL_FLOOR_BYTES)
        else:
            is_error = type(payload) is Log and payload.level in ("ERROR", "CRITICAL")
            part = _ERRORS_PART if is_error else _TIMES_PART if type(payload) in _TIMES else 0
            has_room = lane.written < min(self.share_bytes * part, _FAVOURED_BYTES)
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
        seq, text, lane = None, b"", lane or self._bulk
        try:
            # With no call in this line, neither a thread nor a signal handler can come between.
            self._last_seq = seq = self._last_seq + 1
            line = Line(seq, us or time_ns() // 1000, kind, data, step)
            try:
                text = encode_lines((line,)) if plain else b""
            except UNENCODABLE as error:
                pass_on(error)
                text = b""
            if self.secrets.may_be_in(text):
                text = b""
            if not text or (len(text) > MAX_EVENT_BYTES and len(text) > size_limit(data)):
                text = encode_carefully(line, self.secrets.redact) + b"\n"
            if len(text) >= shared.LEAST_BYTES and lane is self._essential and data.alike_on_ranks:
                text = self._share(text)
            self._append(lane, text, seq)
        except BaseException:
            if seq is not None:
                self._fill_gap(lane, text, Line(seq, time_ns() // 1000, Interrupted.kind, {}, step))
            raise

    def _share(self, text: bytes) -> bytes:
        with ignoring(OSError):  # the line then stays whole, and its write tells of the disk
            text, name = shared.keep(self.folder, text)
            if name not in self._shared_names:
                self._shared_names.add(name)
                self._essential.taken += (self.folder / name).stat().st_size
        return text

    def _append(self, lane: _Lane, text: bytes, seq: int) -> None:
        try:
            # The position shows that the descriptor is still ours, for far less than an fstat.
            try:
                is_ready = lane.room > 0 and os.lseek(lane.fd, 0, os.SEEK_CUR) == lane.position
            except OSError as error:
                pass_on(error)
                is_ready = False
            if not is_ready:
                self._make_ready(lane)
            size = os.write(lane.fd, text)
            lane.room -= size
            lane.position += size
            if size < len(text):
                lane.torn, lane.room = True, 0
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            pass_on(error)
            self.dropped += 1
            self._on_drop(error, seq)

    def _fill_gap(self, lane: _Lane, text: bytes, stand_in: Line) -> None:
        """A signal handler raised during a write. An unused number would look like a loss."""
        path = self.folder / self.writer.segment_name(lane.name, lane.number)
        with ignoring(OSError), open(path, "rb") as segment:
            segment.seek(max(os.fstat(segment.fileno()).st_size - len(text) - MAX_EVENT_BYTES, 0))
            if text and text in segment.read():
                return
        self._append(lane, text or encode_lines((stand_in,)), stand_in.seq)

    def skip(self, count: int) -> None:
        """A gap in the sequence numbers states that events were lost."""
        self._last_seq += count

    def _make_ready(self, lane: _Lane) -> None:
        is_open = lane.file is not None and lane.file.is_ours()
        # Another thread that is rotating leaves the old segment usable, if there is one.
        locked = self._rotating.acquire(timeout=0 if is_open else 1)
        try:
            is_open = lane.file is not None and lane.file.is_ours()
            if is_open and lane.torn:
                os.write(lane.fd, b"\n")
            lane.torn = False
            if not is_open or (locked and lane.room <= 0):
                self._rotate(lane)
            lane.position = os.lseek(lane.fd, 0, os.SEEK_END)
        finally:
            if locked:
                self._rotating.release()

    def _rotate(self, lane: _Lane) -> None:
        number = lane.number + 1
        path = self.folder / self.writer.segment_name(lane.name, number)
        try:
            file = Descriptor.open(path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError as error:
            pass_on(error)
            self.folder.mkdir(parents=True, exist_ok=True)
            file = Descriptor.open(path, os.O_WRONLY | os.O_APPEND)
        if lane.file and lane.file.is_ours():
            lane.file.switch_to(file)
        else:
            lane.file, lane.fd = file, file.fd
        room = segment_bytes(self.share_bytes)
        lane.number, lane.taken, lane.room = number, lane.written + room, room
        # Not for a first segment: each short-lived process would list the files of all before it.
        if lane is self._bulk and number > 0:
            trim(self.folder, self.writer.rank, self.share_bytes)

    def reopen_if_deleted(self) -> int | None:
        """Starts new segments for any that are gone; returns how many events there were so far."""
        lanes = (self._essential, self._bulk)
        gone = [
            lane for lane in lanes if lane.file and lane.file.is_ours() and _is_deleted(lane.fd)
        ]
        if not gone:
            return None
        with self._rotating:
            for lane in gone:
                self._rotate(lane)
        return self._last_seq + 1

    def move(self, folder: Path, writer: Writer) -> None:
        """Renames this writer's files, which stay open."""
        folder.mkdir(parents=True, exist_ok=True)
        for name in self._shared_names.difference(layout.names_in(folder)):
            with ignoring(FileNotFoundError), replacing(folder / name) as copy:
                shutil.copyfile(self.folder / name, copy)
        for path in self.folder.glob(f"{self.writer.name}.*"):
            path.rename(folder / path.name.replace(self.writer.name, writer.name))
        if not layout.segments(self.folder):  # no other writer needs them there
            for name in self._shared_names:
                (self.folder / name).unlink(missing_ok=True)
        self.folder, self.writer = folder, writer

    def close(self) -> None:
        for lane in (self._essential, self._bulk):
            if lane.file:
                lane.file.close()
            lane.file, lane.fd, lane.room = None, -1, 0


def _is_deleted(fd: int) -> bool:
    return os.fstat(fd).st_nlink == 0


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
            with ignoring(FileNotFoundError):
                os.unlink(segment.path)
            excess -= segment.size
