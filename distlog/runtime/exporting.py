"""DISTLOG_EXPORT: runs the exporters at the end of a job, each in a process of its own."""

import time

from distlog.recording.place import Place
from distlog.runtime import errand
from distlog.runtime.errand import Errand, Request
from distlog.store.layout import RunError

_SHARE_BEFORE_UPLOAD = 0.75  # of the time that is left; the upload takes the exports along


def run_exporters(place: Place, deadline: float) -> list[str]:
    """One console line for each."""
    if place.settings.upload:
        deadline -= (deadline - time.monotonic()) * (1 - _SHARE_BEFORE_UPLOAD)
    started = [(entry, Errand(__name__, place, entry, deadline)) for entry in place.settings.export]
    return [running.result(deadline) or _unfinished(entry) for entry, running in started]


def _unfinished(entry: str) -> str:
    name = entry.partition("=")[0]
    return f"the {name} export did not finish; `distlog export --to {name}` has no time limit."


def _export(request: Request) -> str:
    errand.die_at(request.deadline or 0)
    from distlog.analysis.run import Run
    from distlog.export import export

    name, _, target = request.subject.partition("=")
    try:
        return export(Run(request.place.run), name, target)
    except RunError as error:
        return str(error)


def main() -> None:
    errand.serve(_export)
