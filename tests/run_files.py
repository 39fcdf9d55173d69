"""Searches everything that a run has stored."""

import gzip
import re
from pathlib import Path

import duckdb


def _content(path):
    if path.suffix == ".parquet":
        return repr(duckdb.read_parquet(str(path)).fetchall()).encode()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def holding(run, pattern):
    """The names of the run's files that hold the pattern."""
    files = [path for path in Path(run).rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if re.search(pattern.encode(), _content(path))]
