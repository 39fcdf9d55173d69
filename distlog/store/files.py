"""Reads a run's files within bounds, and replaces them so that nobody finds half of one."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# A progress, fault or memory file is some kilobytes long. One beyond this size is damaged.
MAX_STATE_BYTES = 16 << 20


def open_regular(path: str | Path) -> BinaryIO:
    """Opens a file to read. A FIFO, device or folder in its place counts as a missing file."""
    return open(path, "rb", opener=_open_if_regular)


def _open_if_regular(path: str, flags: int) -> int:
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a FIFO would wait for ever
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return os.open(path, flags)


def read_bounded(path: str | Path, most_bytes: int) -> bytes:
    """Returns a whole file, and raises OSError for a larger one without reading it."""
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size > most_bytes:
            raise OSError(errno.EFBIG, f"Larger than {most_bytes >> 20} MiB", str(path))
        return file.read()


def hidden_name(name: str) -> str:
    """Returns a name for a file that becomes `name` once it is whole. No reader lists it."""
    return f".{name}.{os.urandom(4).hex()}"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` unless the block raises."""
    partial = path.with_name(hidden_name(path.name))
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
