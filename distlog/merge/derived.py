"""Keeps what a command has derived from a large merged file beside it, for the next command."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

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

    @property
    def is_kept(self) -> bool:
        return self._folder is not None

    def file(
        self,
        name: str,
        write: Callable[[Path], object],
        read: Callable[[Path], T],
        other_input: Path | None = None,
    ) -> T:
        """Reads the kept file, or else a new one that `write` makes."""
        also_from = self._folder and other_input and _hash_of(other_input)
        with contextlib.suppress(OSError):
            if path := self._find(name, also_from):
                return read(path)
        with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
            write(new := Path(scratch, name))
            self._keep(new, also_from)
            return read(new)

    def value(
        self,
        name: str,
        type: type[T],
        compute: Callable[[], T],
        also_from: object = None,
        is_sound: Callable[[T], bool] = lambda value: True,
    ) -> T:
        """Returns the kept value, or else computes it, and keeps it if it is sound."""
        with contextlib.suppress(OSError, msgspec.ValidationError):
            if path := self._find(name, also_from):
                return msgspec.convert(json.loads(path.read_bytes()), type)
        value = compute()
        if self._folder and is_sound(value):
            with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as scratch:
                # Unlike msgspec, json takes a file's name that is not UTF-8.
                (new := Path(scratch, name)).write_text(json.dumps(msgspec.to_builtins(value)))
                self._keep(new, also_from)
        return value

    def _find(self, name: str, also_from: object) -> Path | None:
        paths = self._folder.glob(f"{name}-*") if self._folder else ()
        return next((p for p in paths if p.name == self._file_name(name, also_from, p)), None)

    def _keep(self, new: Path, also_from: object) -> None:
        if not (folder := self._folder):
            return
        with contextlib.suppress(OSError):  # read-only, or full
            if new.stat().st_size > budget.room_bytes(folder.parent) or folder.is_symlink():
                return
            folder.mkdir(exist_ok=True)
            for stale in folder.glob(f"{new.name}-*"):
                stale.unlink(missing_ok=True)
            with replacing(folder / self._file_name(new.name, also_from, new)) as partial:
                shutil.copyfile(new, partial)

    def _file_name(self, name: str, also_from: object, content: Path) -> str:
        made_from = code_digest(), self._merged_state, also_from, _hash_of(content)
        return f"{name}-{digest(made_from).hex()[:16]}"


def _hash_of(path: Path) -> bytes:
    hashed = hashlib.sha256()
    with open_regular(path) as file:
        while block := file.read(_BLOCK_BYTES):
            hashed.update(block)
    return hashed.digest()
