"""A table holds a series of all ranks in typed columns, for DuckDB to reduce.

It is a temporary Parquet file, so a run of any length takes bounded memory.
"""

import json
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from distlog.events.codec import MAX_LINE_BYTES, Payload
from distlog.merge.database import file_literal, literal
from distlog.merge.rows import Rows


class Table(NamedTuple):
    name: str
    kinds: tuple[type[Payload], ...]  # a run with no event of these has no rows
    # This selects the rows, in order, from `events(row, attempt, ranks, seqs, step, data)`.
    query: str
    # This gives a record's events that no spool holds. They have no `row`.
    unwritten: Callable[[Any], Iterable[dict[str, Any]]] = lambda record: ()


def build(table: Table, rows: Rows, unwritten: Iterable[dict[str, Any]]) -> Rows:
    with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
        more, target = Path(scratch, "unwritten.jsonl"), Path(scratch, "table.parquet")
        events = f"""SELECT file_row_number AS row, attempt, ranks, seqs, step, data
            FROM {rows.source} WHERE {rows.readable(*table.kinds)}"""
        with open(more, "w") as file:
            # Unlike msgspec, json keeps NaN and infinity, and DuckDB reads them.
            file.writelines(json.dumps(event) + "\n" for event in unwritten)
            if file.tell():
                events += f""" UNION ALL BY NAME FROM read_json({file_literal(more)},
                    columns = {{attempt: 'INTEGER', ranks: 'INTEGER[]', step: 'BIGINT',
                        data: 'JSON'}},
                    format = 'newline_delimited', hive_partitioning = false,
                    maximum_object_size = {MAX_LINE_BYTES})"""
        copy = f"COPY (WITH events AS ({events}) FROM ({table.query})) TO {literal(target)}"
        list(rows.query(copy))
        return Rows(rows.db, target)
