"""Gathers what the views need of each run: its tables, its merged file and rows as JSON lines."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from distlog.analysis.record import Record, open_ranks
from distlog.analysis.sql.cache import Entries, ViewCache
from distlog.analysis.sql.views import VIEWS
from distlog.analysis.timing.checkpoints import origins
from distlog.merge.database import Connection, connect
from distlog.merge.merged import as_they_stand, ensure_merged
from distlog.merge.rows import source_of
from distlog.merge.tables import Table

# Told of each run that cannot be read. Without one, such a run is an error.
OnDamaged = Callable[[Path, Exception], None]
# Entries of the cache, beside the views: where the merged file is, and that all of it can be read.
_MERGED, _WHOLE = "merged", "whole"


class _Part(NamedTuple):
    file: Path
    contents: dict[str, bytes]  # by view


def collect(
    runs: Iterable[Record | Path],
    wanted: Collection[str],
    scratch: Path,
    on_damaged: OnDamaged | None,
) -> dict[str, dict[str, Path]]:
    """Returns the files that hold each wanted view's rows, by run. New ones go into `scratch`."""
    derived = [name for name in wanted if not isinstance(VIEWS[name].source, str)]
    checks = on_damaged is not None and len(derived) < len(wanted)
    files: dict[str, dict[str, Path]] = {name: {} for name in wanted}
    with contextlib.closing(_Reader(derived, checks)) as reader:
        for number, run in enumerate(runs):
            path = run.path if isinstance(run, Record) else run
            try:
                part = reader.of_record(run) if isinstance(run, Record) else reader.of_path(run)
            except Exception as error:  # damage shows as any error, and must cost only its run
                if not on_damaged:
                    raise
                on_damaged(path, error)
                continue
            run_name = path.resolve().name  # two copies of a run share an id
            for name in wanted:
                if name not in derived:
                    files[name][run_name] = part.file
                elif content := part.contents[name]:
                    files[name][run_name] = scratch / f"{name}-{number}"
                    files[name][run_name].write_bytes(content)
    return files


class _Reader:
    def __init__(self, derived: list[str], checks: bool) -> None:
        self._derived, self._checks = derived, checks
        self._cache_for = functools.cache(ViewCache)
        self._connection: Connection | None = None

    def _db(self) -> Connection:
        self._connection = self._connection or connect()
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def of_record(self, record: Record) -> _Part:
        if self._checks:
            _read_every_page(record.rows.db, record.rows.file)
        return _Part(record.rows.file, {name: _content(record, name) for name in self._derived})

    def _merged(self, run: Path) -> tuple[Path, Entries]:
        cache = self._cache_for(run.parent)
        entries = cache.of(run)
        known = entries.read(_MERGED)
        if known and os.path.exists(known):
            return Path(os.fsdecode(known)), entries
        manifest, parquet = ensure_merged(as_they_stand(run))
        # A rank writes on through a memory map, and the status of its job changes with the clock.
        if open_ranks(manifest):
            return parquet, Entries()
        if (settled := cache.of(run)) != entries:  # by this merge, or by a writer meanwhile
            _, parquet = ensure_merged(as_they_stand(run))
        settled.write(_MERGED, os.fsencode(parquet.absolute()))
        return parquet, settled

    def of_path(self, run: Path) -> _Part:
        parquet, entries = self._merged(run)
        if self._checks and entries.read(_WHOLE) is None:
            _read_every_page(self._db(), parquet)
            entries.write(_WHOLE, b"")
        contents, record = {}, None
        for name in self._derived:
            if (known := entries.read(name)) is not None:
                contents[name] = known
                continue
            record = record or Record(run, db=self._db())
            contents[name] = _content(record, name)
            # A finding may name the run whose checkpoint this one loaded.
            needs_neighbours = name == "findings" and bool(record.derived(origins))
            entries.write(name, contents[name], needs_neighbours)
        return _Part(parquet, contents)


def _content(record: Record, name: str) -> bytes:
    """Returns a table's Parquet file, or another view's rows as JSON lines."""
    view = VIEWS[name]
    if isinstance(view.source, Table):
        table = record.table(view.source)
        return table.file.read_bytes() if table else b""
    assert callable(view.source)
    columns = list(view.columns)[1:]
    rows = ({key: row[key] for key in columns} for row in view.source(record))
    # Unlike msgspec, json keeps NaN and infinity, and DuckDB reads them.
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return text.encode(errors="replace")


def _read_every_page(db: Connection, file: Path) -> None:
    """Or else a damaged one would end the whole query."""
    db.execute(f"SELECT max(hash(COLUMNS(*))) FROM {source_of(file)}").fetchall()
