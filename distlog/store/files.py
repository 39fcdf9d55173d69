"""Writes a file so that a reader, or a kill, finds either the old content or the new."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def hidden_name(name: str) -> str:
    """For the file that becomes `name` once it is whole. No reader lists it."""
    return f".{name}.{os.urandom(4).hex()}"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` unless the block raises."""
    partial = path.with_name(hidden_name(path.name))
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
