"""A rank's progress record: a small file that is rewritten in place and outlives a kill."""

import contextlib
import fcntl
import functools
import mmap
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from distlog.events.job import RankState, Snapshot
from distlog.store.layout import Writer, folders

SUFFIX = ".progress"
FAULT_SUFFIX = ".fault"
PHASES = ("setup", "running", "forward", "backward", "optimizer", "between")
SETUP, RUNNING, FORWARD, BACKWARD, OPTIMIZER, BETWEEN = range(len(PHASES))

_SIZE = 16384
_POSITION = struct.Struct("<qqq")  # step, phase, beats
_DROPPED = struct.Struct("<q")
_SNAPSHOT = struct.Struct("<II")  # length and CRC-32 of the JSON that follows
_DROPPED_AT, _SNAPSHOT_AT = 24, 32


class ProgressFile:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Real blocks: a store into a sparse map on a full disk is a SIGBUS.
        if os.write(self._fd, bytes(_SIZE)) < _SIZE:
            raise OSError(f"no room for {path.name}")
        # So is a store into a map on a network or copy-on-write file system that has gone stale
        # or full. Those have no device number, and get a system call instead.
        self.set_position: Callable[[int, int, int], None] = self._write_position
        if os.major(os.fstat(self._fd).st_dev):
            self.set_position = functools.partial(
                _POSITION.pack_into, mmap.mmap(self._fd, _SIZE), 0
            )

    def _write_position(self, step: int, phase: int, beats: int) -> None:
        self._write(_POSITION.pack(step, phase, beats), 0)

    def set_dropped(self, to_seq: int) -> None:
        self._write(_DROPPED.pack(to_seq), _DROPPED_AT)

    def set_snapshot(self, snapshot: Snapshot) -> None:
        body = msgspec.json.encode(snapshot)
        if len(body) <= _SIZE - _SNAPSHOT_AT - _SNAPSHOT.size:
            self._write(_SNAPSHOT.pack(len(body), zlib.crc32(body)) + body, _SNAPSHOT_AT)

    def _write(self, content: bytes, offset: int) -> None:
        with contextlib.suppress(OSError):  # the spool reports a failing disk
            os.pwrite(self._fd, content, offset)


def is_abandoned(path: Path) -> bool:
    """Whether its rank is gone. Only the rank's own host can rely on the answer."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def read_state(path: Path) -> RankState | None:
    try:
        content = path.read_bytes()
        step, phase, beats = _POSITION.unpack_from(content)
        length, crc = _SNAPSHOT.unpack_from(content, _SNAPSHOT_AT)
        body = content[_SNAPSHOT_AT + _SNAPSHOT.size :][:length]
        whole = length and zlib.crc32(body) == crc
        return RankState(
            step=None if phase == SETUP else step,
            phase=PHASES[phase],
            beats=beats,
            dropped_to_seq=_DROPPED.unpack_from(content, _DROPPED_AT)[0],
            snapshot=msgspec.json.decode(body, type=Snapshot) if whole else None,
        )
    except (OSError, struct.error, IndexError, msgspec.DecodeError):
        return None


def read_states(folder: Path, pattern: str = "*") -> dict[Writer, RankState]:
    pairs = ((Writer.of(path.name), read_state(path)) for path in folder.glob(pattern + SUFFIX))
    return {writer: state for writer, state in pairs if writer and state}


def of_run(run: Path) -> dict[Writer, RankState]:
    return {w: state for folder in folders(run) for w, state in read_states(folder).items()}


def latest_by_rank(states: dict[Writer, RankState], attempt: int) -> dict[int, Writer]:
    """Under --no-python, several processes may hold one rank, one after another."""

    def recency(writer: Writer) -> tuple[int, int]:
        state = states[writer]
        return state.beats, state.snapshot.us if state.snapshot else 0

    ordered = sorted((writer for writer in states if writer.attempt == attempt), key=recency)
    return {writer.rank: writer for writer in ordered if writer.rank is not None}
