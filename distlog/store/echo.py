"""Lets the node process tell native output from Python's in the files that torchrun tees to.

The rank appends a checksum of each line that Python writes; the other lines are native.
"""

import os
import zlib

CHECKSUM_BYTES = 4
MAX_LINE_CHARACTERS = 1 << 16


def path_of(scratch: str, attempt: int, rank: int | None, fd: int) -> str:
    return os.path.join(scratch, f"echo-{attempt}-{rank}-{fd}")


class LineChecksums:
    """Checksums of the lines in a byte stream that arrives in pieces."""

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


def last_redraw(text: str) -> str:
    """A progress bar redraws itself after each carriage return, and only the last one stays."""
    shown = text.rstrip("\r")
    last = shown.rpartition("\r")[2]
    return last if shown == text else last + "\r"
