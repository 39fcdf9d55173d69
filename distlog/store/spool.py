"""Appends a writer's events to its segments, one `os.write` each.

Nothing here blocks on a lock, so a signal handler or `__del__` may write in the middle of a write.
The usual way through `write` has a twin in C, which `recording/hot/lines.py` calls.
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
from distlog.events.job import Interrupted, Log, Span
from distlog.events.secrets import Secrets
from distlog.events.timing import MemorySeries, TimeWindow
from distlog.interruptions import ignoring, pass_on
from distlog.store import budget, layout, shared
from distlog.store.descriptors import Descriptor
from distlog.store.files import replacing
from distlog.store.layout import Writer
from distlog.store.pacing import Pace

_GRANT_BYTES = 64 << 10  # a lane writes this much between two looks at the disk's free space
_ESSENTIAL_FLOOR_BYTES = 1 << 20
# A verdict reads the whole essential lane of all ranks, and has to be quick. So errors and times,
# which it needs too, go there only until the lane holds these parts of a rank's share.
_ERRORS_PART, _TIMES_PART, _FAVOURED_BYTES = 1 / 16, 1 / 128, 4 << 20
_TIMES = (TimeWindow, MemorySeries)
_LINES = (Log, Span)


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

    def grant(self, room: int) -> None:
        self.taken, self.room = self.written + room, room


class Spool:
    __slots__ = ("__dict__", "_bulk", "_last_seq", "secrets")  # the C reads these

    def __init__(
        self,
        folder: Path,
        writer: Writer,
        share_bytes: int,
        secrets: Secrets | None = None,
        on_drop: Callable[[OSError, int], None] = lambda error, seq: None,
        ranks: int = 1,
    ) -> None:
        """`share_bytes` is this rank's part of the budget, and `ranks` share the disk's room."""
        self.folder, self.writer = folder, writer
        self.share_bytes, self.ranks = share_bytes, ranks
        self.dropped = 0
        self.secrets = secrets or Secrets()
        self._on_drop = on_drop
        self._last_seq = -1
        self._lanes = [_Lane(name) for name in layout.LANES]
        self._essential, self._series, self._detail, self._bulk = self._lanes
        self._room_bytes = 1 << 62  # the run's, at the last look at its disk
        self._paces: dict[str, Pace] = {}  # by kind
        self._rotating = threading.RLock()
        self._shared_names: set[str] = set()

    @property
    def _allowed_bytes(self) -> int:
        return min(self.share_bytes, self._room_bytes // self.ranks)

    def emit(self, payload: Payload, step: int | None = None, us: int | None = None) -> None:
        if self._fits_essential_lane(payload):
            if pace := self._paces.get(payload.kind):  # an outline must not reach across it
                self._finish_outline(pace)
            self._write_event(payload, step, us, self._essential)
        elif type(payload) in _LINES:
            self._write_event(payload, step, us, self._bulk)
        else:
            self._emit_paced(payload, step, us or time_ns() // 1000)

    def _fits_essential_lane(self, payload: Payload) -> bool:
        written = self._essential.written
        if payload.essential:
            floor = min(_ESSENTIAL_FLOOR_BYTES, self._room_bytes // self.ranks // 2)
            return written < max(self._allowed_bytes // 4, floor)
        is_error = type(payload) is Log and payload.level in ("ERROR", "CRITICAL")
        part = _ERRORS_PART if is_error else _TIMES_PART if type(payload) in _TIMES else 0
        return part > 0 and written < min(self._allowed_bytes * part, _FAVOURED_BYTES)

    def _emit_paced(self, payload: Payload, step: int | None, us: int) -> None:
        if not (pace := self._paces.get(payload.kind)):
            pace = self._paces[payload.kind] = Pace(payload.kind)
        if pace.keeps(step):
            self._keep(pace, payload, step, us)
            return
        segment = self._detail.number
        seq = self._write_event(payload, step, us, self._detail)
        if pace.add_detail(payload, seq, step, us):
            self._finish_outline(pace)
        if self._detail.number != segment:
            self._save_unfinished_outlines()

    def _keep(self, pace: Pace, payload: Payload, step: int | None, us: int) -> None:
        before = self._series.written
        self._write_event(payload, step, us, self._series)
        pace.count_kept(self._series.written - before, self._allowed_bytes)

    def _finish_outline(self, pace: Pace) -> None:
        unfinished, pace.unfinished = pace.unfinished, None
        if unfinished:
            self._keep(pace, *unfinished)

    def _save_unfinished_outlines(self) -> None:
        """Writes them into a new segment of detail, since the earlier segments may now go."""
        for pace in list(self._paces.values()):
            if unfinished := pace.unfinished:
                self._detail.grant(max(self._detail.room, 1))  # all go into this one segment
                self._write_event(*unfinished, self._detail)

    def _write_event(self, payload: Payload, step: int | None, us: int | None, lane: _Lane) -> int:
        return self.write(payload.kind, payload, step, is_plain(payload), lane, us)

    def write(
        self,
        kind: str,
        data: Any,
        step: int | None,
        plain: bool,
        lane: _Lane | None = None,
        us: int | None = None,
    ) -> int:
        """Returns the event's number. `plain` promises that JSON can hold `data`, so no NaN."""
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
            return seq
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
                self._note_torn(lane, seq)
        except OSError as error:
            pass_on(error)
            self._drop(error, seq)

    def _note_torn(self, lane: _Lane, seq: int) -> None:
        lane.torn = True
        lane.grant(0)
        self._drop(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), seq)

    def _drop(self, error: OSError, seq: int) -> None:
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
                self._make_room(lane, is_open)
            lane.position = os.lseek(lane.fd, 0, os.SEEK_END)
        finally:
            if locked:
                self._rotating.release()

    def _make_room(self, lane: _Lane, is_open: bool) -> None:
        if not (is_open and self.folder.is_dir()):
            layout.make_folder(self.folder)
        self._room_bytes = budget.room_bytes(layout.run_of(self.folder))
        segment_bytes = budget.segment_bytes(self._allowed_bytes)
        size = os.fstat(lane.fd).st_size if is_open else segment_bytes
        if size >= segment_bytes:
            self._rotate(lane)
            size = 0
        lane.grant(min(segment_bytes - size, _GRANT_BYTES))

    def _rotate(self, lane: _Lane) -> None:
        number = lane.number + 1
        path = self.folder / self.writer.segment_name(lane.name, number)
        file = Descriptor.open(path, os.O_WRONLY | os.O_APPEND)
        if lane.file and lane.file.is_ours():
            lane.file.switch_to(file)
        else:
            lane.file, lane.fd = file, file.fd
        lane.number = number
        # Not for a first segment: each short-lived process would list the files of all before it.
        if number > 0:
            budget.trim(self.folder, self.writer.rank, self._allowed_bytes)

    def reopen_if_deleted(self) -> int | None:
        """Starts new segments for any that are gone; returns how many events there were so far."""
        opened = [lane for lane in self._lanes if lane.file and lane.file.is_ours()]
        gone = [lane for lane in opened if _is_deleted(lane.fd)]
        if not gone:
            return None
        with self._rotating:
            layout.make_folder(self.folder)
            for lane in gone:
                self._rotate(lane)
        return self._last_seq + 1

    def move(self, folder: Path, writer: Writer) -> None:
        """Renames this writer's files, which stay open."""
        layout.make_folder(folder)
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
        for lane in self._lanes:
            if lane.file:
                lane.file.close()
            lane.file, lane.fd = None, -1
            lane.grant(0)


def _is_deleted(fd: int) -> bool:
    return os.fstat(fd).st_nlink == 0
