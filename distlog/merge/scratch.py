"""A merge's working folder. One that a killed merge left behind goes when the run is next read."""

import contextlib
import fcntl
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCK = ".merge-", "lock"
_UNLOCKED_SECONDS = 3600  # how long a folder with no lock may be in use


@contextlib.contextmanager
def scratch_in(run: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=run, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with open(folder / "locking", "wb") as lock:
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                Path(lock.name).rename(folder / _LOCK)
            yield folder


def remove_stale(run: Path) -> None:
    for folder in run.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is locked, or has just gone
            if (folder / _LOCK).exists():
                with open(folder / _LOCK, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif time.time() - folder.stat().st_mtime < _UNLOCKED_SECONDS:
                continue
            shutil.rmtree(folder)
