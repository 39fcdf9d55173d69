"""Lets the node process tell native output from Python's in the files that torchrun tees to.

The rank appends a checksum of each line that Python writes; the other lines are native.
"""

import os
import zlib

from distlog.interruptions import ignoring
from distlog.store.descriptors import Descriptor

CHECKSUM_BYTES = 4
MAX_LINE_CHARACTERS = 1 << 16


def path_of(scratch: str, attempt: int, rank: int | None, fd: int) -> str:
    return os.path.join(scratch, f"echo-{attempt}-{rank}-{fd}")


class LineChecksums:
    """Computes a checksum for each line of a byte stream that arrives in pieces."""

    def __init__(self) -> None:
        self._running = 0

    def feed(self, data: bytes) -> list[bytes]:
        *ended, rest = data.split(b"\n")
        checksums = []
        for piece in ended:
            checksums.append(zlib.crc32(piece, self._running).to_bytes(CHECKSUM_BYTES, "little"))
            self._running = 0
        self._running = zlib.crc32(rest, self._running)
        return checksums


class ChecksumWriter:
    """Writes a rank's checksums. If one is lost, its line is only recorded as native too."""

    def __init__(self) -> None:
        self._file: Descriptor | None = None
        self.reset()

    def reset(self) -> None:
        self._checksums = LineChecksums()

    def feed(self, data: bytes, path: str | None) -> None:
        if (checksums := self._checksums.feed(data)) and path:
            with ignoring(OSError):
                if not (self._file and self._file.is_ours()):
                    self._file = Descriptor.open(path, os.O_WRONLY | os.O_APPEND)
                os.write(self._file.fd, b"".join(checksums))


def last_redraw(text: str) -> str:
    """A progress bar redraws itself after each carriage return, and only the last one stays."""
    if "\r" not in text:
        return text
    shown = text.rstrip("\r")
    last = shown.rpartition("\r")[2]
    return last if shown == text else last + "\r"
