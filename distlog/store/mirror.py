"""Keeps a copy of a growing run in another directory.

Segments only grow, and every copy of one has the same bytes. So any number of processes may add to
a copy at once, and an interrupted copy is only short.
"""

import os
import shutil
from pathlib import Path

from distlog.interruptions import ignoring
from distlog.store import layout, progress
from distlog.store.files import replacing

_Stamp = tuple[int, int]  # a file's size and time


class Mirror:
    def __init__(self, source: Path, target: Path) -> None:
        self.source, self.target = source, target
        self._copied: dict[Path, _Stamp] = {}

    def forget(self) -> None:
        """Forgets what was copied, so that a deleted or damaged copy is made again."""
        self._copied.clear()

    def copy_spools(self, folder: str) -> bool:
        """Returns whether anything was new."""
        source = self.source / layout.SPOOLS / folder
        names = list(filter(layout.is_spool_file, layout.names_in(source)))
        names.sort(key=lambda name: layout.ESSENTIAL not in name)  # what a verdict needs goes first
        copied = [name for name in names if self._copy_if_changed(source / name)]
        return bool(copied)

    def copy_merged(self) -> None:
        if (self.source / layout.EVENTS).exists():
            for path in layout.merged_files(self.source):
                self._copy_if_changed(path)

    def remove_outdated(self) -> None:
        """Removes the copies of files that the budget removed, or that were renamed for a rank."""
        newest_name = {_without_rank(path): path for path in self._copied}
        for path in list(self._copied):
            is_renamed = newest_name[_without_rank(path)] != path and not path.exists()
            if is_renamed or layout.is_trimmed(path):
                self._copy_of(path).unlink(missing_ok=True)
                del self._copied[path]

    def _copy_of(self, path: Path) -> Path:
        return self.target / path.relative_to(self.source)

    def _copy_if_changed(self, path: Path) -> bool:
        with ignoring(FileNotFoundError):  # trimmed meanwhile
            status = path.stat()
            if self._copied.get(path) == (status.st_size, status.st_mtime_ns):
                return False
            copy = self._copy_of(path)
            if path not in self._copied:
                layout.make_run_directory(self.target)
                copy.parent.mkdir(parents=True, exist_ok=True)
            if layout.holds_events(path.name):
                _write_into(copy, path, only_the_end=True)
            elif path.suffix == progress.SUFFIX:  # often, and a rename costs a file server more
                _write_into(copy, path, only_the_end=False)
            else:
                with replacing(copy) as partial:
                    shutil.copyfile(path, partial)
            self._copied[path] = status.st_size, status.st_mtime_ns
        return True


def _without_rank(path: Path) -> tuple[Path, str]:
    return path.parent, path.name.partition("-p")[2] or path.name


def _write_into(copy: Path, path: Path, only_the_end: bool) -> None:
    with (
        open(path, "rb") as source,
        open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as target,
    ):
        if only_the_end:
            source.seek(target.seek(0, os.SEEK_END))
        shutil.copyfileobj(source, target)
