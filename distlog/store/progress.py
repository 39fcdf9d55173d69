"""Writes and reads a rank's progress record, a small file that outlives a kill."""

import fcntl
import functools
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from distlog.events.job import RankState, Snapshot
from distlog.events.metrics import OpenWindow
from distlog.interruptions import ignoring, pass_on
from distlog.keeping import never_free
from distlog.store import disks, ring
from distlog.store.descriptors import Descriptor
from distlog.store.files import open_regular
from distlog.store.layout import Writer, make_folder

SUFFIX = ".progress"
FAULT_SUFFIX = ".fault"
PHASES = ("setup", "running", "forward", "backward", "optimizer", "between")
SETUP, RUNNING, FORWARD, BACKWARD, OPTIMIZER, BETWEEN = range(len(PHASES))

_HEADER, _MAGIC, _VERSION = struct.Struct("<8sq"), b"distlogP", 3
_POSITION = struct.Struct("<qqq")  # step, phase, beats
_DROPPED = _TIME = struct.Struct("<q")
_CHECKED = struct.Struct("<II")  # length and CRC-32 of the bytes that follow
_POSITION_AT = _HEADER.size
_DROPPED_AT = _POSITION_AT + _POSITION.size
_SNAPSHOT_AT, _LINES_AT = _DROPPED_AT + _DROPPED.size, 16384
_LINE_ROOM = 8192  # for each of stdout and stderr
_LINE_BYTES = _LINE_ROOM - _CHECKED.size - _TIME.size
_RING_AT = _LINES_AT + 2 * _LINE_ROOM
_SIZE = _RING_AT + ring.SIZE
_CUT = b"<cut: its start>"


class ProgressFile:
    def __init__(self, path: Path) -> None:
        make_folder(path.parent)
        self._file = Descriptor.open(path, os.O_RDWR)
        with ignoring(OSError):  # not every file system has locks
            fcntl.flock(self._file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Real blocks: a store into a sparse map on a full disk is a SIGBUS.
        if os.write(self._file.fd, _HEADER.pack(_MAGIC, _VERSION).ljust(_SIZE, b"\0")) < _SIZE:
            raise OSError(f"no room for {path.name}")
        self._map: mmap.mmap | None = None
        self.set_position: Callable[[int, int, int], None] = self._write_position
        self.ring_buffer = memoryview(bytearray(ring.SIZE))
        if disks.can_map(path):
            self._map = mmap.mmap(self._file.fd, _SIZE)
            # Freeing a map closes a descriptor of its own, whose number may be the job's by then.
            never_free(self._map)
            self.set_position = functools.partial(_POSITION.pack_into, self._map, _POSITION_AT)
            self.ring_buffer = memoryview(self._map)[_RING_AT:]

    def is_open(self) -> bool:
        return self._file.is_ours()

    def _write_position(self, step: int, phase: int, beats: int) -> None:
        self._write(_POSITION.pack(step, phase, beats), _POSITION_AT)

    def set_dropped(self, to_seq: int) -> None:
        self._write(_DROPPED.pack(to_seq), _DROPPED_AT)

    def set_snapshot(self, snapshot: Snapshot) -> None:
        if not self._map:
            self._write_to_file(bytes(self.ring_buffer), _RING_AT)
        body = msgspec.json.encode(snapshot)
        if len(body) <= _LINES_AT - _SNAPSHOT_AT - _CHECKED.size:
            # Never through the map, which would not renew the file's time. Readers go by that.
            self._write_to_file(_CHECKED.pack(len(body), zlib.crc32(body)) + body, _SNAPSHOT_AT)

    def set_open_windows(self, windows: list[OpenWindow]) -> None:
        """Writes the windows after the ring, so the file grows with the number of series."""
        self._write_to_file(ring.pack_windows(windows), _SIZE)

    def set_unfinished_line(self, fd: int, text: str) -> None:
        """Keeps what has been printed to descriptor 1 or 2 since its last newline."""
        line = text.encode(errors="backslashreplace")
        if len(line) > _LINE_BYTES:
            line = _CUT + line[len(_CUT) - _LINE_BYTES :]
        body = _TIME.pack(time.time_ns() // 1000) + line if line else b""
        content = _CHECKED.pack(len(body), zlib.crc32(body)) + body
        self._write(content, _LINES_AT + (fd - 1) * _LINE_ROOM)

    def _write(self, content: bytes, offset: int) -> None:
        if self._map:
            self._map[offset : offset + len(content)] = content
        else:
            self._write_to_file(content, offset)

    def _write_to_file(self, content: bytes, offset: int) -> None:
        if self._file.is_ours():
            with ignoring(OSError):  # the spool reports a failing disk
                os.pwrite(self._file.fd, content, offset)


def _checked(content: bytes, offset: int) -> bytes:
    """Returns the bytes at `offset`, or none if a kill or this read came amid their write."""
    length, crc = _CHECKED.unpack_from(content, offset)
    body = content[offset + _CHECKED.size :][:length]
    return body if zlib.crc32(body) == crc else b""


def _version(content: bytes) -> int:
    """Formats 1 and 2 had no header, and format 1 ended before the unfinished lines."""
    magic, version = _HEADER.unpack_from(content)
    if magic == _MAGIC:
        return int(version)
    return 2 if len(content) > _LINES_AT else 1


def read_unfinished_lines(path: Path) -> dict[int, tuple[int, str]]:
    """Returns, by descriptor, the time of the last write in microseconds and the text."""
    with ignoring(OSError, struct.error), open_regular(path) as file:
        content = file.read(_RING_AT)
        if _version(content) not in (2, _VERSION):
            return {}
        bodies = {fd: _checked(content, _LINES_AT + (fd - 1) * _LINE_ROOM) for fd in (1, 2)}
        return {
            fd: (_TIME.unpack_from(body)[0], body[_TIME.size :].decode(errors="replace"))
            for fd, body in bodies.items()
            if body[_TIME.size :].strip()
        }
    return {}


def is_locked(path: Path) -> bool | None:
    """Tells whether the rank is alive, or None with no locks. It holds only on the rank's host."""
    try:
        with open_regular(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        pass_on(error)
        return True if isinstance(error, BlockingIOError) else None
    return False


def is_abandoned(path: Path) -> bool:
    return is_locked(path) is False


def read_state(path: Path, calls: int = 0) -> RankState | None:
    """Reads the record with its latest `calls` ledger entries. With 0, it skips the metrics too."""
    try:
        with open_regular(path) as file:
            content = file.read(_SIZE + ring.WINDOWS_BYTES if calls else _LINES_AT)
        version = _version(content)
        head = content if version == _VERSION else bytes(_HEADER.size) + content[:_LINES_AT]
        step, phase, beats = _POSITION.unpack_from(head, _POSITION_AT)
        if version > _VERSION or phase not in range(len(PHASES)):
            return None
        body = _checked(head, _SNAPSHOT_AT)
        state = RankState(
            step=None if phase == SETUP else step,
            phase=PHASES[phase],
            beats=beats,
            dropped_to_seq=_DROPPED.unpack_from(head, _DROPPED_AT)[0],
            snapshot=msgspec.json.decode(body, type=Snapshot) if body else None,
        )
        if calls and version > 1:
            with ignoring(struct.error):  # a file that was cut short still has its position
                state.ledger = ring.read(content[_RING_AT:], calls)
                state.metrics = ring.read_metrics(content[_RING_AT:])
                state.open_windows = ring.read_windows(content[_RING_AT:])
        return state
    except (OSError, struct.error, msgspec.DecodeError) as error:
        pass_on(error)
        return None


def read_states(folder: Path, pattern: str = "*", calls: int = 0) -> dict[Writer, RankState]:
    paths = folder.glob(pattern + SUFFIX)
    pairs = ((Writer.of(path.name), read_state(path, calls)) for path in paths)
    return {w: state for w, state in pairs if w and state and w.is_possible}


def in_folders(folders: list[Path], calls: int = 0) -> dict[Writer, RankState]:
    found = (read_states(folder, calls=calls) for folder in folders)
    return {writer: state for states in found for writer, state in states.items()}


def latest_by_rank(states: dict[Writer, RankState], attempt: int) -> dict[int, Writer]:
    """Under --no-python, several processes may hold one rank, one after another."""

    def recency(writer: Writer) -> tuple[int, int]:
        state = states[writer]
        return state.beats, state.snapshot.us if state.snapshot else 0

    ordered = sorted((writer for writer in states if writer.attempt == attempt), key=recency)
    return {writer.rank: writer for writer in ordered if writer.rank is not None}
