"""DISTLOG_EXPORT: runs the exporters at the end of a job, each in a process of its own."""

from distlog.recording.place import Place
from distlog.shutdown import child_process
from distlog.shutdown.child_process import ChildProcess, Request
from distlog.shutdown.deadline import Deadline
from distlog.store.layout import RunError


def run_exporters(place: Place, deadline: Deadline) -> list[str]:
    """One console line for each."""
    until = deadline.for_exports(upload_follows=bool(place.settings.upload))
    started = {
        entry: ChildProcess(__name__, place, entry, deadline) for entry in place.settings.export
    }
    return [child.result(until) or _unfinished(entry) for entry, child in started.items()]


def _unfinished(entry: str) -> str:
    name = entry.partition("=")[0]
    return f"the {name} export did not finish; `distlog export --to {name}` has no time limit."


def _export(request: Request) -> str:
    assert request.deadline
    child_process.die_at(request.deadline.for_delivery)
    from distlog.analysis.run import Run
    from distlog.export import export

    name, _, target = request.subject.partition("=")
    try:
        place = request.place
        return export(Run(place.run), name, target).replace(str(place.run), str(place.home))
    except RunError as error:
        return str(error)


def main() -> None:
    child_process.serve(_export)
