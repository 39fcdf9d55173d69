"""Keeps what a command has derived from a large merged file beside it, for the next command."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from distlog.store import budget, layout
from distlog.store.files import open_regular, replacing

T = TypeVar("T")
_PACKAGE = Path(__file__).parents[1]
_BLOCK_BYTES = 1 << 20


def digest(facts: object) -> bytes:
    return hashlib.sha256(ascii(facts).encode()).digest()


def file_state(path: str | Path) -> tuple[int, int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        stat = os.stat(path)
        return stat.st_ino, stat.st_size, stat.st_ctime_ns  # unlike mtime, no copy can keep it
    return None


@functools.cache
def code_digest() -> bytes:
    """Another distlog may derive other rows, also where its version is the same."""
    return digest([(str(path), file_state(path)) for path in sorted(_PACKAGE.rglob("*.py"))])


class DerivedFiles:
    """A file's name vouches for its content, and for all that it was made from.

    Whatever goes wrong here only costs time.
    """

    def __init__(self, run: Path | None = None, merged_state: object = None) -> None:
        """With no `run`, nothing is kept."""
        self._folder, self._merged_state = run and run / layout.DERIVED, merged_state

    def get(
        self,
        name: str,
        write: Callable[[Path], object],
        read: Callable[[Path], T],
        other_input: Path | None = None,
    ) -> T:
        """Reads the kept file, or else a new one that `write` makes."""
        made_from = None
        if self._folder:
            made_from = code_digest(), self._merged_state, other_input and _hash_of(other_input)
            with contextlib.suppress(OSError):
                for path in self._folder.glob(f"{name}-*"):
                    if path.name == _file_name(name, made_from, path):
                        return read(path)
        with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
            write(new := Path(scratch, name))
            if self._folder:
                with contextlib.suppress(OSError):  # read-only, or full
                    _keep(new, self._folder / _file_name(name, made_from, new))
            return read(new)


def _keep(new: Path, target: Path) -> None:
    folder = target.parent
    if new.stat().st_size > budget.room_bytes(folder.parent) or folder.is_symlink():
        return
    folder.mkdir(exist_ok=True)
    for stale in folder.glob(f"{new.name}-*"):
        stale.unlink(missing_ok=True)
    with replacing(target) as partial:
        shutil.copyfile(new, partial)


def _file_name(name: str, made_from: object, content: Path) -> str:
    return f"{name}-{digest([made_from, _hash_of(content)]).hex()[:16]}"


def _hash_of(path: Path) -> bytes:
    hashed = hashlib.sha256()
    with open_regular(path) as file:
        while block := file.read(_BLOCK_BYTES):
            hashed.update(block)
    return hashed.digest()
