"""Runs a user's query, and gives its rows as plain Python values."""

import contextlib
import datetime
import decimal
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from distlog.analysis.record import Record
from distlog.analysis.sql.collecting import OnDamaged
from distlog.analysis.sql.database import open_views
from distlog.analysis.sql.views import VIEWS
from distlog.merge.database import Connection, connect
from distlog.store.layout import RunError


class Answer(NamedTuple):
    columns: list[str]
    rows: Iterator[list[Any]]

    def dicts(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows)


@contextlib.contextmanager
def ask(
    runs: Iterable[Record | Path], query: str, on_damaged: OnDamaged | None = None
) -> Iterator[Answer]:
    """The rows come as they are read, so use them inside the `with` block."""
    words = set(re.findall(r"\w+", query.lower()))
    try:
        with open_views(runs, [name for name in VIEWS if name in words], on_damaged) as db:
            if not db.execute(query.encode(errors="replace").decode()):
                raise RunError("the query is empty.")
            yield _answer(db)
    except duckdb.Error as error:
        raise RunError(_reason(error)) from error


def parses(query: str) -> bool:
    with connect() as db, contextlib.suppress(duckdb.Error):
        db.extract_statements(query.encode(errors="replace").decode())
        return True
    return False


def _answer(db: Connection) -> Answer:
    columns = db.description or []
    kinds = [str(column[1]) for column in columns]

    def rows() -> Iterator[list[Any]]:
        while batch := db.fetchmany(2000):
            yield from (list(map(_plain, row, kinds)) for row in batch)

    return Answer(_distinct([column[0] for column in columns]), rows())


def _distinct(names: list[str]) -> list[str]:
    """A join repeats names, which a dict cannot."""
    unique: list[str] = []
    for name in names:
        numbered = (f"{name}_{n}" if n else name for n in range(len(names)))
        unique.append(next(free for free in numbered if free not in unique))
    return unique


def _plain(value: Any, kind: str) -> Any:
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=datetime.timezone.utc)  # the database knows no other zone
    if isinstance(value, list):
        return [_plain(item, kind.removesuffix("[]")) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, "") for key, item in value.items()}
    return json.loads(value) if kind == "JSON" and value is not None else value


def _reason(error: duckdb.Error) -> str:
    text = " ".join(str(error).partition("\nLINE ")[0].split())
    if 'directory "/dev/null"' in text:  # where an extension would go
        return "INSTALL is refused. Queries use no network and no extension."
    if isinstance(error, duckdb.PermissionException) or "extension" in text:
        return f"{text.split('. ')[0].rstrip('.')}. Queries use no network and no extension."
    if missing := re.search(r"Table with name .* does not exist", text):
        return f"{missing[0]}. The views are {', '.join(VIEWS)}."
    return text
