"""A run, finished or not, as it stood when it was opened. Every reader goes through a `Record`.

Rare events are read with `typed`, which keeps them. A series is read with `select` or `by_rank`.
"""

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from distlog.events.codec import Payload
from distlog.events.job import Log, Span
from distlog.events.kinds import built_in_kinds
from distlog.events.timing import TimeWindow
from distlog.merge import upgrade
from distlog.merge.database import Connection, connect, literal
from distlog.merge.derived import DerivedFiles, file_state
from distlog.merge.excerpt import Extent
from distlog.merge.fold import OnProgress
from distlog.merge.manifest import Manifest
from distlog.merge.merged import ensure_merged, merge_excerpt
from distlog.merge.rows import Event, Rows, Typed
from distlog.merge.tables import Table, build
from distlog.store import layout, memory_samples, progress, ring, staging
from distlog.store.layout import Writer

P = TypeVar("P", bound=Payload)
T = TypeVar("T")
_MEMORY_MB = 1000  # DuckDB's share
_ALIVE_SECONDS = 10  # a rank's watchdog writes at least once a second
_SHOWN_AS_STORED = (Log, Span)  # and there may be millions
_SMALL_BYTES = 256 << 10  # in a merged file below this, a query costs more than all its rows


@cache
def _typed_kinds() -> list[type[Payload]]:
    return [kind for kind in built_in_kinds() if kind not in _SHOWN_AS_STORED]


def _spill_folder() -> Path:
    """DuckDB makes it only if a query outgrows its memory, and removes it at the end."""
    return Path(tempfile.gettempdir(), f"distlog-{os.urandom(8).hex()}")


def open_ranks(manifest: Manifest) -> set[int]:
    """Returns the last attempt's ranks that are not known to have ended."""
    last = manifest.attempts[-1:]
    return {rank for one in last for rank in one.partial_ranks if rank not in one.exit_codes}


class Record:
    def __init__(
        self,
        path: Path,
        extent: Extent = Extent.WHOLE,
        on_progress: OnProgress = lambda done: None,
        force: bool = False,
        db: Connection | None = None,
        keeps_derived: bool = False,
    ) -> None:
        """Many records may share a `db`, which takes longer to start than a small run to read."""
        self.path = path
        with contextlib.ExitStack() as stack:
            if extent is not Extent.WHOLE:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="distlog-"))
                self.manifest, self.parquet = merge_excerpt(path, extent, Path(scratch))
            else:
                self.manifest, self.parquet = ensure_merged(path, on_progress, force)
            self.rows = Rows(db or connect(_MEMORY_MB, _spill_folder()), self.parquet)
        self.files = {
            n: f"{folder}/{n}" for folder in layout.folders(path) for n in layout.names_in(folder)
        }
        calls = ring.calls_to_read(self.manifest.most_ranks)
        self.states = progress.of_run(path, calls)  # of the ranks that wrote here
        self.memory_samples = memory_samples.of_run(path)
        self.unfinished_copies = staging.unfinished_copies(path)
        self.is_running = self._has_live_ranks()
        self._derived: dict[Any, Any] = {}
        self._is_small = self.rows.file.stat().st_size < _SMALL_BYTES
        self._kept = DerivedFiles()
        if keeps_derived and not self._is_small:
            self._kept = DerivedFiles(self.parquet.parent, file_state(self.rows.file))

    def derived(self, compute: Callable[["Record"], T]) -> T:
        """Returns `compute(self)`, which is worked out once."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    def typed(self, kind: type[P], attempt: int | None = None) -> list[Typed[P]]:
        if kind not in self._derived:
            self._read(kind)
        return [event for event in self._derived[kind] if attempt in (None, event.attempt)]

    def _read(self, kind: type[Payload]) -> None:
        """The other built-in kinds come along where a query costs more than they do."""
        wanted = {kind.kind: kind}
        if self._is_small and kind.kind in self.kinds:
            unread = (k for k in _typed_kinds() if k not in self._derived)
            wanted = {k.kind: k for k in unread} | wanted
        found: dict[type, list[Typed[Payload]]] = {one: [] for one in wanted.values()}
        if present := [one for name, one in wanted.items() if name in self.kinds]:
            for event in self.rows.typed(*present):
                found[type(event.data)].append(event)
        self._derived |= found

    def by_rank(self, kind: type[P]) -> Iterator[tuple[int, list[int], list[Typed[P]]]]:
        """Reads a series rank by rank and keeps none of it, so it suits a run of any size."""
        rows = self._rows_with(kind)
        return rows.by_rank(kind) if rows else iter(())

    def table(self, table: Table) -> Rows | None:
        """Builds the table at its first use. It is None if the run has nothing for it."""
        if table not in self._derived:
            rows = next(filter(None, map(self._rows_with, table.kinds)), None)
            self._derived[table] = rows and build(table, rows, table.unwritten(self), self._kept)
        return self._derived[table]

    def _rows_with(self, kind: type[Payload]) -> Rows | None:
        if kind is TimeWindow and self._times is not self.rows:
            return self._times
        return self.rows if kind.kind in self.kinds else None

    @cached_property
    def _times(self) -> Rows:
        return upgrade.times(self.manifest.format, self.rows)

    def select(self, table: Table, query: str) -> Iterator[Any]:
        """Runs a query of one table, in which the column `place` numbers the rows."""
        if not (rows := self.table(table)):
            return iter(())
        numbered = f"SELECT *, file_row_number AS place FROM {rows.source}"
        return rows.query(f"WITH {table.name} AS NOT MATERIALIZED ({numbered}) FROM ({query})")

    def unreadable(self) -> list[Event]:
        """Returns the built-in events whose fields do not fit their kind, each with a `reason`."""
        present = [kind for kind in _typed_kinds() if kind.kind in self.kinds]

        def find() -> list[Event]:
            return list(self.rows.unreadable(*present).values())

        def write(path: Path) -> None:
            path.write_bytes(msgspec.json.encode(find()))

        def read(path: Path) -> list[Event]:
            return msgspec.json.decode(path.read_bytes(), type=list[Event])

        return find() if self._is_small else self._kept.get("unreadable", write, read)

    @cached_property
    def kinds(self) -> set[str]:
        query = f"SELECT DISTINCT kind FROM {self.rows.source}"
        return {kind for (kind,) in self.rows.fetch(query)}

    def _has_live_ranks(self) -> bool:
        if not (unended := open_ranks(self.manifest)):
            return False
        last = self.manifest.attempts[-1]
        # A lock tells only on the rank's own host, and only on the file that the rank writes.
        local = [] if self.unfinished_copies else last.hosts.get(socket.gethostname(), [])
        return any(
            self._is_alive(writer, is_local=writer.rank in local)
            for writer in self.states
            if writer.attempt == last.number and writer.rank in unended
        )

    def _is_alive(self, writer: Writer, is_local: bool) -> bool:
        path = self.files.get(writer.name + progress.SUFFIX)
        if not path or (is_local and progress.is_abandoned(Path(path))):
            return False
        if snapshot := self.states[writer].snapshot:
            return time.time() - snapshot.us / 1e6 < _ALIVE_SECONDS
        return is_local  # its watchdog is disabled, and its lock has to do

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
        of_rank = f"""(SELECT * REPLACE (us + delays_us[{at}] AS us), writers[{at}] AS writer,
            seqs[{at}] AS seq FROM {self.rows.source} WHERE {condition})"""
        # A clock can be set back, and a writer's order is its sequence numbers'.
        order = "ORDER BY attempt, max(us) OVER (PARTITION BY writer ORDER BY seq), writer, seq"
        return self.rows.events(tail=order, source=of_rank)
