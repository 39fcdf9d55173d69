"""Finds a file that the job has saved, also after it or its folder was renamed.

These functions wait for the disk, so their callers decide whether they can afford that.
"""

import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from distlog.interruptions import ignoring

DCP_INDEX = ".metadata"  # torch.distributed.checkpoint writes this file of its folder last


class Stamp(NamedTuple):
    """A rename keeps all of these. An inode alone is not enough, since a new file may get it."""

    inode: int | None
    size_bytes: int | None
    modified_ns: int | None


def stamp_of(path: str) -> Stamp | None:
    """Returns None if nothing is there. A folder has its index's inode and time, and no size."""
    with ignoring(FileNotFoundError, NotADirectoryError):
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
        index = os.stat(os.path.join(path, DCP_INDEX))
        return Stamp(index.st_ino, None, index.st_mtime_ns)
    return None


def renamed_to(
    path: str, stamp: Stamp, may_touch: Callable[[os.DirEntry[str]], bool] = lambda entry: True
) -> str | None:
    """Looks in the file's folder, in the one above, and in the folders that these two hold."""
    folder, name = os.path.split(path)
    for entry in filter(may_touch, _entries(folder, os.path.dirname(folder))):
        with ignoring(OSError):
            if not entry.is_symlink():
                for candidate in (entry.path, os.path.join(entry.path, name)):
                    if stamp_of(candidate) == stamp:
                        return candidate
    return None


def _entries(*folders: str) -> Iterator[os.DirEntry[str]]:
    for folder in folders:
        with ignoring(OSError), os.scandir(folder) as entries:
            yield from entries
