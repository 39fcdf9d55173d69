"""A table holds a series of all ranks in typed columns, for DuckDB to reduce.

It is a Parquet file, so a run of any length takes bounded memory.
"""

import functools
import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from distlog.events.codec import MAX_LINE_BYTES, Payload
from distlog.merge.database import file_literal, literal
from distlog.merge.derived import DerivedFiles
from distlog.merge.rows import Rows


class Table(NamedTuple):
    name: str
    kinds: tuple[type[Payload], ...]  # a run with no event of these has no rows
    # This selects the rows, in order, from `events(row, attempt, ranks, seqs, step, data)`.
    query: str
    # This gives a record's events that no spool holds. They have no `row`.
    unwritten: Callable[[Any], Iterable[dict[str, Any]]] = lambda record: ()


def build(
    table: Table, rows: Rows, unwritten: Iterable[dict[str, Any]], kept: DerivedFiles | None = None
) -> Rows:
    with tempfile.NamedTemporaryFile(prefix="distlog-", suffix=".jsonl") as file:
        file.writelines(map(_line, unwritten))
        file.flush()
        more = Path(file.name) if file.tell() else None
        write = functools.partial(_write, table, rows, more)
        read = functools.partial(Rows, rows.db)
        return (kept or DerivedFiles()).file(table.name, write, read, other_input=more)


def _line(event: dict[str, Any]) -> bytes:
    """msgspec is far quicker, but only json keeps NaN and infinity, which DuckDB reads."""
    text = msgspec.json.encode(event)
    return (json.dumps(event).encode() if b"null" in text else text) + b"\n"


def _write(table: Table, rows: Rows, more: Path | None, target: Path) -> None:
    events = f"""SELECT file_row_number AS row, attempt, ranks, seqs, step, data
        FROM {rows.source} WHERE {rows.readable(*table.kinds)}"""
    if more:
        events += f""" UNION ALL BY NAME FROM read_json({file_literal(more)},
            columns = {{attempt: 'INTEGER', ranks: 'INTEGER[]', step: 'BIGINT', data: 'JSON'}},
            format = 'newline_delimited', hive_partitioning = false,
            maximum_object_size = {MAX_LINE_BYTES})"""
    query = f"WITH events AS ({events}) FROM ({table.query})"
    list(rows.query(f"COPY ({query}) TO {literal(target)} (FORMAT parquet)"))
