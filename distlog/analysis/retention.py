"""Chooses the runs of a directory that are beyond a limit. Nothing is merged for that."""

import time
from pathlib import Path

import msgspec

from distlog.analysis import removal
from distlog.analysis.locate import is_run, runs_in
from distlog.events.job import End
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
    size_bytes: int  # of distlog's files
    reason: str
    kept: list[str]  # the user's own files and folders in it


class Skipped(msgspec.Struct):
    path: str
    reason: str


class Choice(msgspec.Struct):
    runs: list[Expired] = []  # newest first
    running: list[str] = []  # these are beyond a limit too, but their job may be running
    skipped: list[Skipped] = []  # these cannot be read or removed

    def skip(self, path: str | Path, error: Exception) -> None:
        self.skipped.append(Skipped(str(path), getattr(error, "strerror", None) or str(error)))


def beyond(directory: Path, limits: Limits) -> Choice:
    """A run is beyond the limits if it is beyond any one of them."""
    if is_run(directory):
        raise RunError(f"{directory} is a run. Name the directory that holds the runs.")
    choice, sizes = Choice(), list[int]()
    for path, manifest in runs_in(directory):
        if path.is_symlink():  # its target lies elsewhere
            continue
        # What cannot be read, such as a newer format, may be running.
        if isinstance(manifest, RunError):
            if layout.RUN_ID.fullmatch(path.name):
                choice.skip(path, manifest)
            continue
        # A folder of the user's may hold a copy of some spools. It then has no run's id.
        if not layout.RUN_ID.fullmatch(manifest.id):
            continue
        try:
            contents = removal.contents_of(path)
            if not contents.files:
                continue
            sizes.append(sum(file.st_size for file in contents.files.values()))
            if not (reason := _passed_limit(path, manifest, sizes, limits)):
                continue
            if _may_be_running(path, _quiet_seconds(contents, manifest)):
                choice.running.append(str(path))
                continue
            removal.check_removable(path, contents)
            kept = sorted(map(str, contents.others))
            choice.runs.append(Expired(str(path), sizes[-1], reason, kept))
        except OSError as error:
            choice.skip(path, error)
    return choice


def remove(choice: Choice) -> None:
    """A run that cannot be removed moves from `runs` to `skipped`."""
    for run in list(choice.runs):
        try:
            removal.remove(Path(run.path))
        except OSError as error:
            choice.runs.remove(run)
            choice.skip(run.path, error)


def _passed_limit(path: Path, manifest: Manifest, sizes: list[int], limits: Limits) -> str | None:
    """`sizes` are those of this run and of all newer ones."""
    if limits.keep is not None and len(sizes) > limits.keep:
        return "--keep"
    if limits.max_bytes is not None and sum(sizes) > limits.max_bytes:
        return "--max-size"
    if limits.older_than_seconds is not None and _age(path, manifest) > limits.older_than_seconds:
        return "--older-than"
    return None


def _quiet_seconds(contents: removal.Contents, manifest: Manifest) -> float:
    spools = [file for path, file in contents.files.items() if path.parts[0] == layout.SPOOLS]
    return time.time() - max((file.st_mtime for file in spools), default=manifest.created)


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
