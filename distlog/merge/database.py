"""DuckDB, kept off the network and within a memory limit."""

import glob
import os
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection


def connect(memory_mb: int = 2000, spill: Path | None = None) -> Connection:
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "memory_limit": f"{memory_mb}MB",
        "threads": min(os.cpu_count() or 1, 4),
        "temp_directory": str(spill or ""),
    }
    connection = duckdb.connect(config=config)
    connection.execute("SET enable_progress_bar = false")
    return connection


def literal(text: str | Path) -> str:
    """Values go into the SQL as text: binding a parameter makes DuckDB import numpy and pandas."""
    return "'" + str(text).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def file_literal(path: str | Path) -> str:
    return literal(glob.escape(str(path)))
