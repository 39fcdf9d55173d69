"""Folded events, unfolded again: once for each rank, at that rank's own time."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from distlog.analysis.record import Record
from distlog.merge.database import literal


class OwnEvent(NamedTuple):
    us: int
    attempt: int
    rank: int | None  # None for a launcher
    step: int | None
    kind: str
    data: dict[str, Any]


def own_events(record: Record, kinds: Iterable[str]) -> Iterator[OwnEvent]:
    query = f"""SELECT us, delays_us, attempt, ranks, step, kind, data FROM {record.rows.source}
        WHERE kind IN ({", ".join(map(literal, kinds))})"""
    for us, delays, attempt, ranks, step, kind, text in record.rows.fetch(query):
        try:
            data = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            data = {"message": text}
        for delay, rank in zip(delays, ranks or [None], strict=False):
            yield OwnEvent(us + delay, attempt, rank, step, kind, data)
