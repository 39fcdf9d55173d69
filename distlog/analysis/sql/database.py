"""A DuckDB database that holds the views over some runs."""

import contextlib
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from distlog.analysis.record import Record
from distlog.analysis.sql.collecting import OnDamaged, collect
from distlog.analysis.sql.views import VIEWS, SqlView
from distlog.events.codec import MAX_LINE_BYTES
from distlog.merge.database import Connection, connect, file_literal, literal
from distlog.merge.tables import Table


@contextlib.contextmanager
def open_views(
    runs: Iterable[Record | Path], wanted: Collection[str], on_damaged: OnDamaged | None = None
) -> Iterator[Connection]:
    """Every view exists, but only the `wanted` ones are worked out and have rows."""
    with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
        files = collect(runs, wanted, Path(scratch), on_damaged)
        with connect(spill=Path(scratch, "spill")) as db:
            for name, view in VIEWS.items():
                rows = _rows(view, files[name]) if files.get(name) else None
                db.execute(f"CREATE VIEW {name} AS {_typed(view, rows)}")
            _confine(db)
            yield db


def _rows(view: SqlView, files: dict[str, Path]) -> str:
    """Makes one scan of all runs' files. DuckDB takes seconds to plan a union of hundreds."""
    names, paths = ", ".join(map(literal, files)), ", ".join(map(file_literal, files.values()))
    run = f"[{names}][file_index::BIGINT + 1] AS run"
    parquet = f"""SELECT {run}, make_timestamp(us) AS time, *
        FROM read_parquet([{paths}], hive_partitioning = false)"""
    if isinstance(view.source, Table):
        return parquet
    if isinstance(view.source, str):
        return f"WITH merged AS NOT MATERIALIZED ({parquet}) {view.source}"
    times = [name for name, kind in view.columns.items() if kind == "TIMESTAMP"]
    stored = dict(list(view.columns.items())[1:]) | dict.fromkeys(times, "DOUBLE")
    converted = (f"make_timestamp(({t} * 1e6)::BIGINT) AS {t}" if t in times else t for t in stored)
    return f"""SELECT {run}, {", ".join(converted)} FROM read_json([{paths}],
        format = 'newline_delimited', columns = {stored}, hive_partitioning = false,
        maximum_object_size = {4 * MAX_LINE_BYTES})"""


def _typed(view: SqlView, rows: str | None) -> str:
    columns = ", ".join(
        f'TRY_CAST({name if rows else "NULL"} AS {kind}) AS "{name}"'
        for name, kind in view.columns.items()
    )
    return f"SELECT {columns} " + (f"FROM ({rows})" if rows else "WHERE false")


def _confine(db: Connection) -> None:
    """A query may use local files, but neither a URL nor an extension, and cannot undo that."""
    db.execute("SET TimeZone = 'UTC'")
    db.execute("SET python_enable_replacements = false")
    db.execute("SET allowed_directories = ['/']")
    # Before DuckDB 2.0, INSTALL downloads all the same if it has a place for the file.
    db.execute("SET extension_directory = '/dev/null/extensions'")
    db.execute("SET enable_external_access = false")
    db.execute("SET lock_configuration = true")
