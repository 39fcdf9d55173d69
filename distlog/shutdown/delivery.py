"""DISTLOG_EXPORT: runs the exporters at the end of a job, each in a process of its own."""

from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.shutdown.child_process import Request
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.ending import add_lines
from distlog.shutdown.supervisor import Supervisor


def deliver(last_words: str, place: Place, lead: bool, deadline: Deadline) -> str:
    """Exports the run if this side leads the job, and adds a line for each export."""
    lines = _run_exporters(place, deadline) if lead else None
    return add_lines(last_words, lines or [])


@guarded
def _run_exporters(place: Place, deadline: Deadline) -> list[str]:
    until = deadline.for_exports(upload_follows=bool(place.settings.upload))
    exporters = {entry: Supervisor("distlog.shutdown.exporter") for entry in place.settings.export}
    for entry, exporter in exporters.items():
        exporter.send(Request(place=place, subject=entry, deadline=deadline))
    return [exporter.result(until) or _unfinished(entry) for entry, exporter in exporters.items()]


def _unfinished(entry: str) -> str:
    name = entry.partition("=")[0]
    return f"the {name} export did not finish; `distlog export --to {name}` has no time limit."
