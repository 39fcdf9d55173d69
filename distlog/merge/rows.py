"""Reads the merged Parquet file."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import duckdb
import msgspec

from distlog.events import limits
from distlog.events.codec import Payload
from distlog.keeping import never_free
from distlog.merge.database import Connection, file_literal, literal
from distlog.store.layout import RunError

P = TypeVar("P", bound=Payload)
_open: "weakref.WeakSet[Rows]" = weakref.WeakSet()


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
    """Returns a Parquet file as it stands after FROM."""
    return f"read_parquet({file_literal(path)}, hive_partitioning = false)"


def _keep_for_ever() -> None:
    """Closing a database joins its threads. A forked child has none of them, and would segfault."""
    for rows in _open:
        never_free(rows.db)


os.register_at_fork(after_in_child=_keep_for_ever)


class Rows:
    """The rows of a Parquet file. It is held open, so it may be replaced or deleted meanwhile."""

    def __init__(self, db: Connection, path: Path) -> None:
        fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, fd).atexit = False
        _open.add(self)
        self.db, self.file = db, Path(f"/dev/fd/{fd}")
        self.source = source_of(self.file)
        self._unreadable: dict[str, dict[int, Event]] = {}  # by each kind that was read, and row

    def query(self, query: str) -> Iterator[Any]:
        with self.db.cursor() as cursor:
            cursor.execute(query)
            while batch := cursor.fetchmany(500):
                yield from batch

    def fetch(self, query: str) -> Iterator[Any]:
        """Runs a query that can fail only if the file is damaged."""
        try:
            yield from self.query(query)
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

    def typed(self, *kinds: type[P], where: str = "true", order: str = "") -> Iterator[Typed[P]]:
        """Yields built-in events, less any whose fields were damaged or cut beyond use."""
        query = f"""SELECT file_row_number, us, attempt, ranks, step, kind, data FROM {self.source}
            WHERE {_is_of(kinds)} AND {where}"""
        query += f" ORDER BY {order}" if order else ""
        return self._decoded(kinds, query, is_whole=where == "true")

    def by_rank(self, *kinds: type[P]) -> Iterator[tuple[int, list[int], list[Typed[P]]]]:
        """Yields an attempt, ranks whose events of these kinds are the same, and those events."""
        query = f"""
            WITH events AS NOT MATERIALIZED (
                SELECT file_row_number AS row, unnest(ranks) AS rank, us, attempt, step, kind, data
                FROM {self.source} WHERE {_is_of(kinds)}
            ), alike AS (
                SELECT attempt, min(rank) AS rank, list(rank) AS ranks FROM (
                    SELECT attempt, rank, sum(hash(row)) AS rows FROM events GROUP BY attempt, rank
                ) GROUP BY attempt, rows
            )
            SELECT row, us, attempt, list_sort(ranks), step, kind, data
            FROM events JOIN alike USING (attempt, rank) ORDER BY attempt, rank, row"""
        events = self._decoded(kinds, query, is_whole=False)
        for (attempt, ranks), of_ranks in itertools.groupby(events, lambda e: (e.attempt, e.ranks)):
            yield attempt, ranks, list(of_ranks)

    def unreadable(self, *kinds: type[Payload]) -> dict[int, Event]:
        """Returns the events that `typed` leaves out, by row. Their data has the `reason`."""
        if unread := [kind for kind in kinds if kind.kind not in self._unreadable]:
            # Fetching the other columns too would take longer than the decoding.
            query = f"SELECT file_row_number, kind, data FROM {self.source} WHERE {_is_of(unread)}"
            decode = decoder(unread)
            bad = [row for row, kind, data in self.fetch(query) if type(decode(kind, data)) is str]
            self._unreadable |= {kind.kind: {} for kind in unread}
            if bad:
                list(self.typed(*unread, where=f"file_row_number IN {bad}"))
        return {row: event for kind in kinds for row, event in self._unreadable[kind.kind].items()}

    def readable(self, *kinds: type[Payload]) -> str:
        """Returns the SQL condition for the rows that `typed` gives."""
        left_out = ", ".join(map(str, [-1, *self.unreadable(*kinds)]))
        return f"{_is_of(kinds)} AND file_row_number NOT IN ({left_out})"

    def _decoded(self, kinds: Sequence[type[P]], query: str, is_whole: bool) -> Iterator[Typed[P]]:
        decode = decoder(kinds)
        unreadable = {kind.kind: self._unreadable.get(kind.kind, {}) for kind in kinds}
        for row, us, attempt, ranks, step, kind, data in self.fetch(query):
            if isinstance(payload := decode(kind, data), str):
                why = {"reason": payload}
                unreadable[kind][row] = Event(us / 1e6, attempt, ranks, step, kind, why)
            else:
                yield Typed(us / 1e6, attempt, ranks, step, payload)
        if is_whole:
            self._unreadable |= unreadable


def decoder(kinds: Sequence[type[P]]) -> Callable[[str, str | bytes], P | str]:
    """The function gives an event's payload, or the reason why it has none."""
    decoders = {kind.kind: msgspec.json.Decoder(kind, strict=False) for kind in kinds}
    checks = {kind.kind: limits.check_for(kind) for kind in kinds}

    def decode(kind: str, data: str | bytes) -> P | str:
        try:
            checks[kind](payload := decoders[kind].decode(data))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            return str(error)
        return payload

    return decode


def _is_of(kinds: Iterable[type[Payload]]) -> str:
    return f"kind IN ({', '.join(literal(kind.kind) for kind in kinds)})"
