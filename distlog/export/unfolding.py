"""Unfolds the merged rows again: once for each rank, at that rank's own time."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distlog.analysis.run import Run
from distlog.merge.database import literal

Row = dict[str, Any]


def streamed(run: Run, query: str) -> Iterator[Row]:
    """Yields the query's rows through a file, since a long log does not fit in a list."""
    with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
        path = Path(scratch, "rows.jsonl")
        run.sql(f"COPY ({query}) TO {literal(path)} (FORMAT json)")
        with open(path, "rb") as lines:
            yield from map(json.loads, lines)  # it takes the NaN that DuckDB writes


def rows_by_rank(run: Run, view: str, where: str = "true") -> Iterator[Row]:
    """Yields rows of `events` or `logs`, each with its `us`, `rank`, `host` and `clock_offset_us`.

    A launcher's row has no rank, or else that of the rank which it is about.
    """
    workers = {(row["attempt"], row["rank"]): row for row in run.sql("FROM workers")}
    query = f"SELECT * EXCLUDE (run, time), epoch_us(time) AS us FROM {view} WHERE {where}"
    for row in streamed(run, query):
        ranks = row["ranks"] or [(row.get("data") or {}).get("rank")]
        for delay, rank in zip(row["delays_us"], ranks, strict=False):
            worker = workers.get((row["attempt"], rank), {})
            yield row | {
                "us": row["us"] + delay,
                "rank": rank,
                "host": worker.get("host"),
                "clock_offset_us": worker.get("clock_offset_us", 0),
            }
