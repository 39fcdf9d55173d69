"""A merged run, opened for reading."""

import ctypes
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from distlog.events.codec import Payload
from distlog.events.job import RankState
from distlog.merge.database import connect, literal
from distlog.merge.fold import OnProgress
from distlog.merge.merged import ensure_merged
from distlog.merge.rows import Event, Rows, Typed
from distlog.store import layout, progress
from distlog.store.layout import Writer

P = TypeVar("P", bound=Payload)
T = TypeVar("T")
_ALIVE_SECONDS = 10  # a rank's watchdog writes at least once a second
_open: "weakref.WeakSet[Record]" = weakref.WeakSet()


def _keep_for_ever() -> None:
    """Closing a database joins its threads. A forked child has none of them, and would segfault."""
    for record in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(record.rows.db))


os.register_at_fork(after_in_child=_keep_for_ever)


class Record:
    def __init__(
        self, path: Path, on_progress: OnProgress = lambda done: None, force: bool = False
    ) -> None:
        self.path = path
        self.manifest, parquet = ensure_merged(path, on_progress, force)
        self.rows = Rows(connect(), parquet)
        _open.add(self)
        self._derived: dict[Any, Any] = {}

    def derived(self, compute: Callable[["Record"], T]) -> T:
        """`compute(self)`, worked out once."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    def typed(self, kind: type[P], attempt: int | None = None) -> list[Typed[P]]:
        if kind not in self._derived:
            self._derived[kind] = self.rows.typed(kind) if kind.kind in self._kinds else []
        return [event for event in self._derived[kind] if attempt in (None, event.attempt)]

    @cached_property
    def _kinds(self) -> set[str]:
        query = f"SELECT DISTINCT kind FROM {self.rows.source}"
        return {kind for (kind,) in self.rows.db.execute(query).fetchall()}

    @cached_property
    def states(self) -> dict[Writer, RankState]:
        """The progress records of the ranks that wrote to this directory."""
        return progress.of_run(self.path)

    @property
    def is_running(self) -> bool:
        if not self.manifest.attempts:
            return False
        last = self.manifest.attempts[-1]
        open_ranks = set(last.partial_ranks) - last.exit_codes.keys()
        local = last.hosts.get(socket.gethostname(), [])
        gone = {
            Writer.of(path.name)
            for folder in layout.folders(self.path)
            for path in folder.glob(f"*{progress.SUFFIX}")
            if open_ranks and progress.is_abandoned(path)
        }
        return any(
            time.time() - state.snapshot.us / 1e6 < _ALIVE_SECONDS
            for writer, state in self.states.items()
            if state.snapshot and writer.attempt == last.number and writer.rank in open_ranks
            if not (writer in gone and writer.rank in local)
        )

    def events(
        self,
        kinds: Iterable[str] = (),
        ranks: Iterable[int] = (),
        steps: tuple[int, int] | None = None,
        attempt: int | None = None,
        where: str = "true",
    ) -> Iterator[Event]:
        """A kind may end in `*`. One rank's events come in that rank's order, with its times."""
        conditions, wanted = [where], sorted(ranks)
        if patterns := [f"kind = {literal(k)} OR kind GLOB {literal(k)}" for k in kinds]:
            conditions.append(" OR ".join(patterns))
        if wanted:
            conditions.append(f"list_has_any(ranks, {wanted})")
        if steps:
            conditions.append(f"step BETWEEN {int(steps[0])} AND {int(steps[1])}")
        if attempt is not None:
            conditions.append(f"attempt = {int(attempt)}")
        condition = " AND ".join(f"({part})" for part in conditions)
        if len(wanted) != 1:
            return self.rows.events(condition)
        at = f"list_position(ranks, {wanted[0]})"
        own = f"""(SELECT * REPLACE (us + delays_us[{at}] AS us), writers[{at}] AS writer,
            seqs[{at}] AS seq FROM {self.rows.source} WHERE {condition})"""
        # A clock can be set back, and a writer's order is its sequence numbers'.
        order = "ORDER BY attempt, max(us) OVER (PARTITION BY writer ORDER BY seq), writer, seq"
        return self.rows.events(tail=order, source=own)
