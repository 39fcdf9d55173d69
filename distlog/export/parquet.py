"""The SQL views as Parquet files."""

from distlog.analysis.run import Run
from distlog.analysis.sql import VIEWS
from distlog.export.files import writing
from distlog.merge.database import literal
from distlog.store import layout

# The types that every reader knows: JSON as text, and times marked as UTC.
_PORTABLE = {"JSON": "VARCHAR", "TIMESTAMP": "TIMESTAMPTZ"}


def export(run: Run, target: str | None) -> str:
    folder = target or str(run.path / layout.EXPORTS / "parquet")
    for name, view in VIEWS.items():
        columns = (f'"{c}"::{_PORTABLE.get(k, k)} AS "{c}"' for c, k in view.columns.items())
        with writing(folder, f"{name}.parquet") as file:
            run.sql(
                f"""COPY (SELECT {", ".join(columns)} FROM {name})
                TO {literal(file.absolute())} (FORMAT parquet, COMPRESSION zstd)"""
            )
    return folder
