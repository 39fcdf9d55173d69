"""The exporter process: runs one exporter, which may be a plug-in that prints, hangs or crashes."""

from distlog.shutdown import child_process
from distlog.store.layout import RunError

_MAX_CHARACTERS = 4096  # what a plug-in returns goes to the job's console


def _export(request: child_process.Request) -> str:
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
    child_process.serve(lambda request: _export(request)[:_MAX_CHARACTERS])
