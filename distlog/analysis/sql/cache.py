"""Keeps the rows that were worked out for a run, so that the next query of many runs is quick."""

import contextlib
import os
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

from distlog.merge.derived import code_digest, digest, file_state
from distlog.merge.merged import cache_dir
from distlog.store import layout
from distlog.store.files import replace_file

_MOST_BYTES = 32 << 20


class ViewCache:
    """The cache of one directory's runs. Whatever goes wrong here only costs time."""

    def __init__(self, directory: Path) -> None:
        self._folder = cache_dir(f"views of {directory.resolve()}")
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = layout.names_in(directory)
            for gone in set(layout.names_in(self._folder)).difference(names):
                shutil.rmtree(self._folder / gone)
        self._neighbours = digest(list(filter(layout.RUN_ID.fullmatch, names)))

    def of(self, run: Path) -> "Entries":
        spools = (f"{f}/{name}" for f in layout.folders(run) for name in layout.names_in(f))
        merged = (f"{run}/{name}" for name in (layout.MANIFEST, layout.EVENTS))
        files = [(path, file_state(path)) for path in [*merged, *spools]]
        alone = digest([code_digest(), os.path.realpath(run), files])
        return Entries(self._folder / run.name, alone, digest([alone, self._neighbours]))


class Entries(NamedTuple):
    """Each begins with a digest of all that it was made from, and counts only while that holds."""

    folder: Path | None = None  # with none, nothing is kept
    alone: bytes = b""
    with_neighbours: bytes = b""

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError, zlib.error):
            content = (self.folder / name).read_bytes() if self.folder else b""
            if content and content.startswith((self.alone, self.with_neighbours)):
                return zlib.decompress(content[len(self.alone) :])
        return None

    def write(self, name: str, rows: bytes, needs_neighbours: bool = False) -> None:
        if not self.folder or len(rows) > _MOST_BYTES:
            return
        stamp = self.with_neighbours if needs_neighbours else self.alone
        with contextlib.suppress(OSError):
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(exist_ok=True)
            replace_file(self.folder / name, stamp + zlib.compress(rows, 1))
