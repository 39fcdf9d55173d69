"""Runs the exporters of DISTLOG_EXPORT at the end of a job, each in a process of its own."""

from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.shutdown.child_process import Request, die_at, serve
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.ending import add_lines
from distlog.shutdown.supervisor import Supervisor
from distlog.store.layout import RunError

_MAX_CHARACTERS = 4096  # what a plug-in returns goes to the job's console


def deliver(last_words: str, place: Place, lead: bool, deadline: Deadline) -> str:
    """Exports the run if this side leads the job, and adds a line for each export."""
    lines = _run_exporters(place, deadline) if lead else None
    return add_lines(last_words, lines or [])


@guarded
def _run_exporters(place: Place, deadline: Deadline) -> list[str]:
    until = deadline.for_exports(upload_follows=bool(place.settings.upload))
    exporters = {entry: Supervisor(__name__) for entry in place.settings.export}
    for entry, exporter in exporters.items():
        exporter.send(Request(place=place, subject=entry, deadline=deadline))
    return [exporter.result(until) or _unfinished(entry) for entry, exporter in exporters.items()]


def _unfinished(entry: str) -> str:
    name = entry.partition("=")[0]
    return f"the {name} export did not finish; `distlog export --to {name}` has no time limit."


def _export(request: Request) -> str:
    assert request.deadline
    die_at(request.deadline.for_delivery)
    from distlog.analysis.run import Run
    from distlog.export import export

    place, (name, _, target) = request.place, request.subject.partition("=")
    try:
        return export(Run(place.run), name, target).replace(str(place.run), str(place.home))
    except RunError as error:
        return str(error)


def main() -> None:
    serve(lambda request: _export(request)[:_MAX_CHARACTERS])
