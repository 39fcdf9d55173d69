"""Chooses the runs of a directory that are beyond a limit. Nothing is merged for that."""

import os
import time
from pathlib import Path

import msgspec

from distlog.analysis.locate import is_run, runs_in
from distlog.events.job import End
from distlog.interruptions import ignoring
from distlog.merge.manifest import Manifest
from distlog.merge.merged import is_merged
from distlog.store import layout, progress, staging
from distlog.store.layout import RunError
from distlog.store.reader import Follower

# How long a job that has not ended may write nothing. A live one does so several times a second.
_QUIET_SECONDS = 60
_QUIET_SECONDS_WHILE_COPYING = 24 * 3600  # its node may be suspended, or cut off from this disk


class Limits(msgspec.Struct):
    keep: int | None
    older_than_seconds: float | None
    max_bytes: int | None


class Expired(msgspec.Struct):
    path: str
    size_bytes: int
    reason: str
    is_running: bool  # or may be, and so stays


def beyond(directory: Path, limits: Limits) -> list[Expired]:
    """Newest first. A run is beyond the limits if it is beyond any one of them."""
    if is_run(directory):
        raise RunError(f"{directory} is a run. Name the directory that holds the runs.")
    # What cannot be read, such as a newer format, may be running. A link's target lies elsewhere.
    runs = [(p, m) for p, m in runs_in(directory) if isinstance(m, Manifest) and _is_ours(p, m)]
    found, total = [], 0
    for newer, (path, manifest) in enumerate(runs):
        files = _files(path)
        size = sum(file.st_size for file in files)
        total += size
        reason = ""
        if limits.keep is not None and newer >= limits.keep:
            reason = "--keep"
        elif limits.max_bytes is not None and total > limits.max_bytes:
            reason = "--max-size"
        elif (
            limits.older_than_seconds is not None
            and _age(path, manifest) > limits.older_than_seconds
        ):
            reason = "--older-than"
        if reason:
            quiet = time.time() - max(
                (file.st_mtime for file in _files(path / layout.SPOOLS)), default=manifest.created
            )
            found.append(Expired(str(path), size, reason, _may_be_running(path, quiet)))
    return found


def _is_ours(path: Path, manifest: Manifest) -> bool:
    """A folder of the user's may hold a copy of some spools. It then has no run's id."""
    return bool(layout.RUN_ID.fullmatch(manifest.id)) and not path.is_symlink()


def _files(folder: Path) -> list[os.stat_result]:
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with ignoring(FileNotFoundError):
                found.append(os.lstat(os.path.join(parent, name)))
    return found


def _age(path: Path, manifest: Manifest) -> float:
    """Since its last event, so that a long job is not old on the day it ends."""
    if manifest.last_time and is_merged(path):
        return time.time() - manifest.last_time
    written = (segment.modified for segment in layout.run_segments(path))
    return time.time() - max(written, default=manifest.last_time or manifest.created)


def _may_be_running(path: Path, quiet_seconds: float) -> bool:
    records = (p for folder in layout.folders(path) for p in folder.glob(f"*{progress.SUFFIX}"))
    if any(map(progress.is_locked, records)):
        return True
    if staging.unfinished_copies(path):
        return quiet_seconds < _QUIET_SECONDS_WHILE_COPYING
    if quiet_seconds >= _QUIET_SECONDS:
        return False
    return all(line.kind != End.kind for _, line in Follower(path, layout.ESSENTIAL).poll())
