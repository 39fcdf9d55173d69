"""Tells a local disk from a network's, without touching the latter: it may be frozen.

A device number is no test, since Lustre has one. Only a file system's type is.
"""

import _thread
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from distlog.interruptions import ignoring

T = TypeVar("T")
_IN_MEMORY = ("tmpfs", "ramfs", "rootfs")
_MAPPABLE = ("ext2", "ext3", "ext4", "xfs", "f2fs", "jfs", *_IN_MEMORY)
# On these a store into a map needs a new block, and is a SIGBUS once the disk is full.
_COPY_ON_WRITE = ("btrfs", "zfs", "bcachefs", "overlay", "aufs")
_LOCAL = (*_MAPPABLE, *_COPY_ON_WRITE)
_MAX_LINKS = 40  # Linux follows no more symbolic links than this in one path


def is_local(path: str | Path) -> bool:
    return _type_of(path) in _LOCAL


def can_map(path: str | Path) -> bool:
    return _type_of(path) in _MAPPABLE


def local_temporary_directories() -> list[str]:
    """Lists the writable ones: the user's choice first, and then disks before memory."""

    def usable(paths: list[str]) -> list[str]:
        return [path for path in paths if path and is_local(path) and os.access(path, os.W_OK)]

    usual = sorted(
        usable(["/tmp", "/var/tmp", "/dev/shm"]), key=lambda p: _type_of(p) in _IN_MEMORY
    )
    return [*map(os.path.abspath, usable([os.environ.get("TMPDIR", "")])), *usual]


def unless_frozen(read: Callable[[], T], seconds: float) -> T | None:
    """Reads in a thread that `threading` does not list. It returns None if that fails or hangs."""
    results: list[T] = []
    done = _thread.allocate_lock()
    done.acquire()

    def work() -> None:
        try:
            with ignoring(OSError):
                results.append(read())
        finally:
            done.release()

    _thread.start_new_thread(work, ())
    done.acquire(timeout=seconds)
    return results[0] if results else None


def _mounts() -> dict[str, str]:
    """Returns file system types by mount point. A later mount hides an earlier one."""
    found = {}
    with ignoring(OSError), open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            _, point, kind, *_ = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
            found[os.fsdecode(point)] = kind.decode()
    return found


def _type_of(path: str | Path) -> str:
    """Goes down the path as the kernel would, but reads links on local disks alone."""
    mounts, links = _mounts(), 0
    here, rest = Path("/"), list(Path(os.path.abspath(path)).parts[1:])

    def type_at(folder: Path) -> str:
        return next((mounts[str(p)] for p in (folder, *folder.parents) if str(p) in mounts), "")

    while rest and links < _MAX_LINKS:
        here = Path(os.path.normpath(here / rest.pop(0)))
        if type_at(here) in _LOCAL and str(here) not in mounts:
            with ignoring(OSError):  # it is no link, or is yet to be made
                rest[:0] = Path(os.readlink(here)).parts
                here, links = here.parent, links + 1
    return type_at(here)
