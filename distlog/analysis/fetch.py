"""Brings runs at a URL into the local cache. Only what is new is downloaded."""

import collections
import contextlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from distlog.events.urls import explain, public
from distlog.merge.merged import cache_dir
from distlog.store import layout, progress
from distlog.store.files import replace_file
from distlog.store.layout import RunError
from distlog.store.remote import Remote, split_tail

_SAFE_NAME = re.compile(r"\w[\w .+=@-]{0,200}")
_SPOOL_FILE = re.compile(rf"{layout.SPOOLS}/{layout.FOLDER.pattern}/[\w.-]+", re.ASCII)


def fetch(url: str) -> Iterator[Path]:
    """The run at `url`, or else the runs in it, newest first."""
    try:
        remote, found = Remote(url), False
        for folder, name in _candidates(remote):
            sizes = remote.sizes(folder)
            if layout.MANIFEST in sizes or any(map(_SPOOL_FILE.fullmatch, sizes)):
                found = True
                source = posixpath.join(public(url), folder).rstrip("/")
                yield _update(remote, folder, sizes, cache_dir(source) / name)
    except Exception as error:  # each kind of store has its own
        raise RunError(f"cannot read {public(url)}: {explain(error, url)}.") from None
    if not found:
        raise RunError(f"{public(url)} holds no distlog run.")


def _candidates(remote: Remote) -> list[tuple[str, str]]:
    names: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        names = list(filter(_SAFE_NAME.fullmatch, remote.names()))
    if layout.MANIFEST in names or layout.SPOOLS in names:
        last_part = posixpath.basename(remote.path(""))
        return [("", last_part if _SAFE_NAME.fullmatch(last_part) else "run")]
    # An id starts with the run's time. Any other folder may be too large to list.
    return [(name, name) for name in reversed(names) if layout.RUN_ID.fullmatch(name)]


def _update(remote: Remote, folder: str, sizes: dict[str, int], run: Path) -> Path:
    parts = collections.defaultdict(list)  # by file: where each part starts, and its name
    for name in filter(_SPOOL_FILE.fullmatch, sizes):
        whole, offset = split_tail(name)
        if layout.is_spool_file(posixpath.basename(whole)):
            parts[whole].append((offset, name))
    grown = []

    def update_file(whole: str) -> None:
        path = run / whole
        path.parent.mkdir(parents=True, exist_ok=True)
        for offset, name in sorted(parts[whole]):
            have = path.stat().st_size if path.exists() else 0
            if offset <= have < offset + sizes[name] or name.endswith(progress.SUFFIX):
                with contextlib.suppress(FileNotFoundError):  # a running job has removed it
                    head = path.read_bytes()[:offset] if offset else b""
                    replace_file(path, head + remote.read(posixpath.join(folder, name)))
                    grown.append(layout.holds_events(path.name))

    layout.make_run_directory(run)
    remote.each(update_file, parts)
    if any(grown) or not (run / layout.EVENTS).exists():
        for name in filter(sizes.__contains__, layout.MERGED):
            remote.download(posixpath.join(folder, name), run / name)
    return run
