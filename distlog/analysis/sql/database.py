"""A DuckDB database that holds the views over some runs."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from distlog.analysis.record import Record
from distlog.analysis.sql.views import VIEWS, View
from distlog.events.codec import MAX_LINE_BYTES
from distlog.interruptions import pass_on
from distlog.merge.database import Connection, connect, file_literal, literal
from distlog.merge.rows import source_of

# Told of each run that cannot be read. Without one, such a run is an error.
OnDamaged = Callable[[Path, Exception], None]


def run_name(record: Record) -> str:
    """The directory's name, since two copies of a run share an id."""
    return record.path.resolve().name


@contextlib.contextmanager
def open_views(
    runs: Iterable[Record | Path], wanted: Collection[str], on_damaged: OnDamaged | None = None
) -> Iterator[Connection]:
    """Every view exists, but only the `wanted` ones are worked out and have rows."""
    with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
        files: dict[str, str] = {}
        for run in runs:
            try:
                record = run if isinstance(run, Record) else Record(run)
                _add(record, wanted, Path(scratch), check=on_damaged is not None)
                # A record that is opened here is closed again, so its file goes by name.
                files[run_name(record)] = (
                    record.rows.source if record is run else source_of(record.parquet)
                )
            except Exception as error:  # damage shows as any error, and must cost only its run
                pass_on(error)
                if not on_damaged:
                    raise
                on_damaged(run.path if isinstance(run, Record) else run, error)
        with connect(spill=Path(scratch, "spill")) as db:
            for name, view in VIEWS.items():
                rows = _rows(view, Path(scratch, name), files) if name in wanted else None
                db.execute(f"CREATE VIEW {name} AS {_typed(view, rows)}")
            _confine(db)
            yield db


def _add(record: Record, wanted: Collection[str], scratch: Path, check: bool) -> None:
    """All of a run's rows or none."""
    texts, run = {}, {"run": run_name(record)}
    for name in wanted:
        view = VIEWS[name]
        if callable(view.source):
            columns = list(view.columns)[1:]
            rows = (run | {key: row[key] for key in columns} for row in view.source(record))
            # Unlike msgspec, json keeps NaN and infinity, and DuckDB reads them.
            texts[name] = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if check and len(texts) < len(wanted):  # or else a damaged page would end the whole query
        record.rows.db.execute(f"SELECT max(hash(COLUMNS(*))) FROM {record.rows.source}").fetchall()
    for name, text in texts.items():
        with open(scratch / name, "ab") as file:
            file.write(text.encode(errors="replace"))


def _rows(view: View, lines: Path, files: dict[str, str]) -> str | None:
    if not files:
        return None
    if isinstance(view.source, str):
        each = (f"SELECT {literal(run)} AS run, * FROM {source}" for run, source in files.items())
        return f"WITH merged AS NOT MATERIALIZED ({_union(list(each))}) {view.source}"
    times = [name for name, kind in view.columns.items() if kind == "TIMESTAMP"]
    stored = view.columns | dict.fromkeys(times, "DOUBLE")
    converted = (f"make_timestamp(({t} * 1e6)::BIGINT) AS {t}" if t in times else t for t in stored)
    return f"""SELECT {", ".join(converted)} FROM read_json({file_literal(lines)},
        format = 'newline_delimited', columns = {stored}, hive_partitioning = false,
        maximum_object_size = {4 * MAX_LINE_BYTES})"""


def _union(queries: list[str]) -> str:
    """As a balanced tree: DuckDB limits an expression's depth to 1,000."""
    if len(queries) == 1:
        return queries[0]
    half = len(queries) // 2
    return f"({_union(queries[:half])}) UNION ALL ({_union(queries[half:])})"


def _typed(view: View, rows: str | None) -> str:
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
