"""Finds runs from what a user types."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from distlog import settings
from distlog.events.urls import is_url
from distlog.merge.manifest import Manifest, read_manifest
from distlog.store import layout, staging
from distlog.store.layout import RunError


class NotPermitted(RunError):
    """The run is another user's, who does not let this one read it."""


def is_run(path: Path) -> bool:
    try:
        return os.path.isfile(path / layout.MANIFEST) or any(layout.run_segments(path))
    except OSError:  # nothing but its name can be read
        return bool(layout.RUN_ID.fullmatch(path.name)) and os.path.isdir(path)


def runs_in(directory: Path) -> list[tuple[Path, Manifest | RunError]]:
    """Newest first. A run that cannot be opened comes with the reason."""
    staging.recover(directory)
    if os.path.isfile(directory):
        raise RunError(f"{directory} is a file, not a directory of runs.")
    if not directory.is_dir():
        raise RunError(f"{directory} does not exist. Run a job with DISTLOG=1, or set DISTLOG_DIR.")
    found: list[tuple[float, Path, Manifest | RunError]] = []
    for path in [directory] if is_run(directory) else filter(is_run, directory.iterdir()):
        try:
            manifest = read_manifest(path)
            layout.folders(path)  # this fails where only the manifest may be read
            found.append((manifest.created, path, manifest))
        except (RunError, OSError) as error:
            problem = RunError(str(error))
            if isinstance(error, PermissionError):
                problem = NotPermitted(f"you may not read {path}.")
            with contextlib.suppress(OSError):
                found.append((path.stat().st_mtime, path, problem))
    return [item[1:] for item in sorted(found, key=lambda item: item[:2], reverse=True)]


def default_directory() -> Path:
    return Path(settings.read()[0].dir)


def find_run(given: str | os.PathLike[str] | None) -> Path:
    """A run's directory, URL, name or id, a file in it, or a directory of runs (the newest)."""
    if url := _url(given):
        return next(_fetch(url))
    home = default_directory()
    path = home if given is None else Path(os.path.expanduser(given))
    staging.recover(path)
    if os.path.isfile(path) and is_run(path.parent):
        return path.parent
    if given is None or os.path.isdir(path):
        if runs := runs_in(path) or (given and _runs_below(path / settings.Settings().dir)):
            return _newest(runs)
        problem = f"{path} holds no distlog run."
    else:
        problem = f"{given} is neither a run's directory nor the name of a run in {home}."
    if given and (run := named_run(str(given))):
        return run
    raise RunError(problem)


def _newest(runs: list[tuple[Path, Manifest | RunError]]) -> Path:
    """Passes over other users' private runs, but not over a damaged one, which may be meant."""
    for path, manifest in runs:
        if not isinstance(manifest, NotPermitted):
            return path
    raise RunError(str(runs[0][1]))


def named_run(name: str) -> Path | None:
    """The newest run in DISTLOG_DIR with this name or id."""
    for run, manifest in _runs_below(default_directory()):
        if name in (run.name, getattr(manifest, "name", None)):
            return run
    return None


def find_runs(given: str | None) -> list[Path]:
    """Every run in a directory or at a URL, newest first."""
    if url := _url(given):
        return list(_fetch(url))
    directory = Path(os.path.expanduser(given)) if given else default_directory()
    if found := runs_in(directory) or _runs_below(directory / settings.Settings().dir):
        return [path for path, _ in found]
    raise RunError(f"{directory} holds no distlog run.")


def _url(given: str | os.PathLike[str] | None) -> str | None:
    wanted = settings.unquoted(os.environ.get("DISTLOG_DIR", "")) if given is None else given
    return str(wanted) if is_url(wanted) else None


def _fetch(url: str) -> Iterator[Path]:
    from distlog.analysis.fetch import fetch  # fsspec is slow to import

    return fetch(url)


def _runs_below(directory: Path) -> list[tuple[Path, Manifest | RunError]]:
    return runs_in(directory) if directory.is_dir() else []
