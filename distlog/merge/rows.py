"""Reads the merged Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import duckdb
import msgspec

from distlog.events import limits
from distlog.events.codec import Payload
from distlog.merge.database import Connection, file_literal, literal
from distlog.store.layout import RunError

P = TypeVar("P", bound=Payload)


class Event(msgspec.Struct):
    """One event, with every rank that recorded it."""

    time: float
    attempt: int
    ranks: list[int]
    step: int | None
    kind: str
    data: dict[str, Any]


class Typed(msgspec.Struct, Generic[P]):
    time: float
    attempt: int
    ranks: list[int]
    step: int | None
    data: P


def damaged(error: Exception) -> RunError:
    reason = str(error).partition("\n")[0]
    return RunError(f"cannot read the merged run ({reason}). `distlog merge RUN` makes it again.")


def source_of(path: Path) -> str:
    """A merged file, as it stands after FROM."""
    return f"read_parquet({file_literal(path)}, hive_partitioning = false)"


class Rows:
    def __init__(self, db: Connection, path: Path) -> None:
        self.db = db
        self.unreadable: dict[str, list[Event]] = {}  # by kind, once `typed` has read that kind
        self.source = source_of(path)

    def fetch(self, query: str) -> Iterator[Any]:
        try:
            with self.db.cursor() as cursor:
                cursor.execute(query)
                while batch := cursor.fetchmany(500):
                    yield from batch
        except duckdb.Error as error:
            raise damaged(error) from error

    def events(self, where: str = "true", tail: str = "", source: str = "") -> Iterator[Event]:
        columns = "us, attempt, ranks, step, kind, data"
        query = f"SELECT {columns} FROM {source or self.source} WHERE {where} {tail}"
        for us, attempt, ranks, step, kind, data in self.fetch(query):
            try:
                yield Event(us / 1e6, attempt, ranks, step, kind, msgspec.json.decode(data))
            except (msgspec.DecodeError, RecursionError):
                yield Event(us / 1e6, attempt, ranks, step, kind, {"unreadable": data})

    def typed(self, *kinds: type[P], where: str = "true") -> Iterator[Typed[P]]:
        """Built-in events, less any whose fields were damaged or cut beyond use."""
        decoders = {kind.kind: msgspec.json.Decoder(kind, strict=False) for kind in kinds}
        query = f"""SELECT us, attempt, ranks, step, kind, data FROM {self.source}
            WHERE kind IN ({", ".join(map(literal, decoders))}) AND {where}"""
        self.unreadable |= {kind: [] for kind in decoders}
        for us, attempt, ranks, step, kind, data in self.fetch(query):
            try:
                limits.check(payload := decoders[kind].decode(data))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                why = {"reason": str(error)}
                self.unreadable[kind].append(Event(us / 1e6, attempt, ranks, step, kind, why))
                continue
            yield Typed(us / 1e6, attempt, ranks, step, payload)
