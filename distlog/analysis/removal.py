"""Finds and removes what distlog wrote in a run. A user's own files there stay."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from stat import S_ISREG
from typing import NamedTuple

from distlog.analysis.sql import VIEWS
from distlog.store import layout

# These patterns match paths within a run, as docs/format.md and docs/export.md list them.
_VIEW = f"({'|'.join(VIEWS)})"
_SPOOLS = rf"{layout.SPOOLS}/{layout.FOLDER.pattern}"
_SCRATCH = r"\.merge-\w{8}"  # a merge that was killed leaves it behind
_DAY = r"day=\d{4}-\d\d-\d\d"
_BOARD_PART = r"(mean|rank_\d+)"
_EXPORT_FOLDERS = (
    "parquet",
    rf"dataset(/{_VIEW}(/{_DAY})?)?",
    rf"tensorboard(/attempt_\d+)?(/{_BOARD_PART})?",
)
_EXPORT_FILES = (
    r"trace\.json",
    rf"parquet/{_VIEW}\.parquet",
    rf"dataset/{_VIEW}/{_DAY}/{layout.RUN_ID.pattern}\.parquet",
    rf"tensorboard(/attempt_\d+)?/{_BOARD_PART}/events\.out\.tfevents\.[^/]+",
)
_FOLDER = re.compile(
    rf"{layout.SPOOLS}|{_SPOOLS}|{_SCRATCH}(/.*)?|{layout.DERIVED}"
    rf"|{layout.EXPORTS}(/({'|'.join(_EXPORT_FOLDERS)}))?"
)
_FILE = re.compile(
    "|".join(
        [
            *map(re.escape, layout.MERGED),
            r"report\.html",
            rf"{_SPOOLS}/staging\.json",
            rf"{_SCRATCH}/.*",
            rf"{layout.DERIVED}/\w+-[0-9a-f]{{16}}",
            rf"{layout.EXPORTS}/({'|'.join(_EXPORT_FILES)})",
        ]
    )
)
_WRITERS_FILE = re.compile(r"[^.]+\.(progress|fault|memory|tensor-\d+\.safetensors)")
_UNFINISHED = re.compile(r"\.(.+)\.[0-9a-f]{8}")  # as files.hidden_name makes it


class Contents(NamedTuple):
    files: dict[PurePosixPath, os.stat_result]  # distlog's, by their paths within the run
    others: list[PurePosixPath]  # a folder stands for all that it holds


class _Folder(NamedTuple):
    path: PurePosixPath
    fd: int
    contents: Contents  # without what its subfolders hold
    subfolders: list[str]  # distlog's


def contents_of(run: Path) -> Contents:
    found = Contents({}, [])
    for folder in _walk(run):
        found.files.update(folder.contents.files)
        found.others.extend(folder.contents.others)
    return found


def check_removable(run: Path, contents: Contents) -> None:
    """Raises PermissionError beforehand, so that no run is left half removed."""
    for folder in {path.parent for path in contents.files}:
        if not os.access(run / folder, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "you may not write there")


def remove(run: Path) -> None:
    """The manifest goes last. After an error the folder is thus still a run, for the next try."""
    for folder in _walk(run):
        for path in sorted(folder.contents.files, key=lambda path: path.name == layout.MANIFEST):
            with contextlib.suppress(FileNotFoundError):  # somebody else is cleaning too
                os.unlink(path.name, dir_fd=folder.fd)
        for name in folder.subfolders:
            with contextlib.suppress(OSError):  # it holds something of the user's
                os.rmdir(name, dir_fd=folder.fd)
    with contextlib.suppress(OSError):
        run.rmdir()


def _walk(run: Path) -> Iterator[_Folder]:
    return _walk_from(None, run, PurePosixPath())


def _walk_from(parent_fd: int | None, name: str | Path, path: PurePosixPath) -> Iterator[_Folder]:
    """Yields distlog's folders, the deepest first.

    It goes by descriptors, so it does not even follow a link that replaces a folder meanwhile.
    """
    try:
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent_fd)
    except FileNotFoundError:  # a merge has finished with it
        return
    try:
        folder = _Folder(path, fd, Contents({}, []), [])
        for entry in list(os.scandir(fd)):
            with contextlib.suppress(FileNotFoundError):  # a running job has removed it
                _sort_in(entry, folder)
        for subfolder in folder.subfolders:
            yield from _walk_from(fd, subfolder, path / subfolder)
        yield folder
    finally:
        os.close(fd)


def _sort_in(entry: os.DirEntry[str], folder: _Folder) -> None:
    path, stat = folder.path / entry.name, entry.stat(follow_symlinks=False)
    if entry.is_dir(follow_symlinks=False) and _FOLDER.fullmatch(str(path)):
        folder.subfolders.append(entry.name)
    elif S_ISREG(stat.st_mode) and _is_written_by_distlog(path):
        folder.contents.files[path] = stat
    else:
        folder.contents.others.append(path)


def _is_written_by_distlog(path: PurePosixPath) -> bool:
    unfinished = _UNFINISHED.fullmatch(path.name)
    name = unfinished[1] if unfinished else path.name
    if re.fullmatch(_SPOOLS, str(path.parent)) and layout.is_spool_file(name):
        # A user's copy, such as NAME.jsonl.bak, also begins with a writer's name.
        return layout.holds_events(name) or bool(_WRITERS_FILE.fullmatch(name))
    return bool(_FILE.fullmatch(str(path.parent / name)))
