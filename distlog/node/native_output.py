"""Records what C++ and subprocesses print, from the files that torchrun tees or redirects to."""

import codecs
import collections
import contextlib
import os
import re
from pathlib import Path

from msgspec.structs import replace

from distlog.events.job import Log
from distlog.events.secrets import without
from distlog.recording.place import Place
from distlog.recording.recorder import open_spool
from distlog.settings import LEVELS
from distlog.store import echo, progress, secret_hashes

_READ_BYTES = 1 << 20
_READS_PER_TICK = 8
_GLOG = re.compile(r"(?:\[rank\d+\]:)?\[?([WEF])\d{3,4} ")
# A line, or the whole traceback of a Python program that the rank started.
_ENTRY = re.compile(r"Traceback \(most recent call last\):(?:\n .*)+(?:\n.*)?|.+")
_GLOG_LEVELS = {"W": "WARNING", "E": "ERROR", "F": "CRITICAL"}


class NativeOutput:
    def __init__(self, place: Place, rank: int, paths: tuple[str, str]) -> None:
        self._place, self._rank = place, rank
        self._spool = open_spool(replace(place, rank=rank))
        self._files = [
            _File(path, echo.path_of(place.scratch, place.attempt, rank, fd))
            for fd, path in enumerate(paths, start=1)
            if place.scratch and place.redirected and path not in ("", os.devnull)
        ]

    def read(self, ending: bool) -> None:
        lines = [line for file in self._files for line in file.native_lines(ending) if line.strip()]
        if not lines:
            return
        states = progress.read_states(self._place.spools, f"a{self._place.attempt}-r{self._rank}-*")
        step = max(
            (state.step for state in states.values() if state.step is not None), default=None
        )
        text = "\n".join(lines)
        if self._place.scratch:
            text = without(text, secret_hashes.find(self._place.scratch, text))
        for line in _ENTRY.findall(text):
            marked = _GLOG.match(line)
            level = _GLOG_LEVELS[marked[1]] if marked else "INFO"
            if LEVELS[level] >= self._place.settings.level:
                self._spool.emit(Log(level=level, message=line, source="native"), step)


class _File:
    def __init__(self, path: str, echo_path: str) -> None:
        self._path, self._echo_path = path, echo_path
        self._offset = self._echo_offset = self._lines = 0
        self._from_python: collections.Counter[bytes] = collections.Counter()
        self._checksums = echo.LineChecksums()
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._unfinished = ""
        # A node process that takes over from a dead one must not record its lines again.
        self._bookmark = Path(echo_path + ".lines")
        self._recorded = int(_read(str(self._bookmark), 0) or 0)

    def native_lines(self, ending: bool) -> list[str]:
        lines: list[str] = []
        for _ in range(_READS_PER_TICK * (32 if ending else 1)):
            if not (data := _read(self._path, self._offset)):
                break
            self._offset += len(data)
            lines += self._split(data)
        if ending and self._unfinished:
            lines += self._split(b"\n")
        if lines:
            with contextlib.suppress(OSError):
                self._bookmark.write_text(str(self._lines))
        return lines

    def _split(self, data: bytes) -> list[str]:
        # After the output: a rank writes a line's checksum before the line.
        size = echo.CHECKSUM_BYTES
        while len(echoed := _read(self._echo_path, self._echo_offset)) >= size:
            whole = len(echoed) - len(echoed) % size
            self._from_python.update(echoed[at : at + size] for at in range(0, whole, size))
            self._echo_offset += whole
        *lines, rest = (self._unfinished + self._decode(data)).split("\n")
        self._unfinished = echo.last_redraw(rest)[-echo.MAX_LINE_CHARACTERS :]
        native = []
        for line, checksum in zip(lines, self._checksums.feed(data), strict=True):
            self._lines += 1
            if count := self._from_python.pop(checksum, 0):
                if count > 1:
                    self._from_python[checksum] = count - 1
            elif self._lines > self._recorded:
                native.append(echo.last_redraw(line).rstrip("\r"))
        return native


def _read(path: str, offset: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(_READ_BYTES)
    except OSError:
        return b""
