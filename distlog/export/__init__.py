"""An exporter is a function `(run, target) -> where it went`, found by its name."""

from collections.abc import Callable
from importlib import metadata
from typing import TYPE_CHECKING

from distlog.events.urls import explain, public
from distlog.store.layout import RunError

if TYPE_CHECKING:  # a job checks the names as it starts, and must not load DuckDB for that
    from distlog.analysis.run import Run

Exporter = Callable[["Run", str | None], object]
_GROUP = "distlog.exporters"
_BUILT_IN = ("perfetto", "otlp", "parquet", "tensorboard", "dataset")
_SAME_NAMES_FOR_EACH_RUN = ("perfetto", "parquet", "tensorboard")


def exporters() -> dict[str, metadata.EntryPoint]:
    # Ours are not read from the installed metadata, so that they also work from a plain checkout.
    ours = (metadata.EntryPoint(n, f"distlog.export.{n}:export", _GROUP) for n in _BUILT_IN)
    return {entry.name: entry for entry in [*metadata.entry_points(group=_GROUP), *ours]}


def check_for_many(name: str, target: str | None) -> None:
    """Raises if the exporter is unknown, or if several runs would overwrite each other's files."""
    _find(name)
    if name in _SAME_NAMES_FOR_EACH_RUN and target and "{run}" not in target:
        raise RunError(f"each run would overwrite the last one's {name} files: put {{run}} in -o.")


def _find(name: str) -> metadata.EntryPoint:
    known = exporters()
    if name not in known:
        raise RunError(f"there is no exporter {public(name)!r}; choose from {', '.join(known)}.")
    return known[name]


def export(run: "Run", name: str, target: str | None) -> str:
    """Returns a sentence that says where the run went. Any failure is a RunError."""
    entry = _find(name)
    try:
        exporter: Exporter = entry.load()
        where = exporter(run, target.replace("{run}", run.path.name) if target else None)
    except (Exception, SystemExit) as error:  # a plug-in may raise anything
        raise RunError(f"the {name} export failed: {explain(error, target or '')}.") from None
    return f"{name} export: {public(str(where or 'done'))}"
