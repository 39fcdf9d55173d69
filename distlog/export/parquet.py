"""Exports the SQL views as Parquet files."""

import contextlib
from collections.abc import Mapping

from distlog.analysis.run import Run
from distlog.analysis.sql import VIEWS
from distlog.export.files import writing
from distlog.merge.database import literal
from distlog.store import layout

# The types that every reader knows: JSON as text, and times marked as UTC.
_PORTABLE = {"JSON": "VARCHAR", "TIMESTAMP": "TIMESTAMPTZ"}


def export(run: Run, target: str | None) -> str:
    folder = target or str(run.path / layout.EXPORTS / "parquet")
    write_views(run, folder, {view: f"{view}.parquet" for view in VIEWS})
    return folder


def write_views(run: Run, folder: str, names: Mapping[str, str], key: str | None = None) -> None:
    """`names` are the files, by view. `key` takes the place of the name in the column `run`.

    No file appears before all are made, and the first appears last.
    """
    with contextlib.ExitStack() as stack:
        copies = []
        for view, name in names.items():
            kinds = VIEWS[view].columns
            values = {c: f'"{c}"::{_PORTABLE.get(kind, kind)}' for c, kind in kinds.items()}
            values |= {"run": literal(key)} if key else {}
            columns = ", ".join(f'{value} AS "{column}"' for column, value in values.items())
            file = literal(stack.enter_context(writing(folder, name)).absolute())
            copies.append(
                f"COPY (SELECT {columns} FROM {view}) TO {file} (FORMAT parquet, COMPRESSION zstd)"
            )
        run.sql(";".join(copies))
