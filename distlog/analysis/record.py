"""A run, finished or not, as it stood when it was opened. Every reader goes through a `Record`.

Rare events are read with `typed`, which keeps them. A series is read with `select` or `by_rank`.
"""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from distlog.events.codec import Payload
from distlog.events.job import Log, Span
from distlog.events.kinds import built_in_kinds
from distlog.events.timing import TimeWindow
from distlog.merge import upgrade
from distlog.merge.database import Connection, connect, literal
from distlog.merge.derived import DerivedFiles, digest, file_state
from distlog.merge.excerpt import Extent
from distlog.merge.fold import OnProgress
from distlog.merge.manifest import Manifest
from distlog.merge.merged import as_they_stand, ensure_merged, read_excerpt
from distlog.merge.rows import Event, Rows, Typed
from distlog.merge.spools import Spools
from distlog.merge.tables import Table, build
from distlog.merge.unmerged import Unmerged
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
        run: Path | Spools,
        extent: Extent = Extent.WHOLE,
        on_progress: OnProgress = lambda done: None,
        force: bool = False,
        db: Connection | None = None,
        keeps_derived: bool = False,
    ) -> None:
        """Many records may share a `db`, which takes longer to start than a small run to read."""
        if not isinstance(run, Spools):  # which a caller may have listed already
            run = as_they_stand(run) if extent is Extent.WHOLE else Spools(run)
        self.path, self._spools = run.run, run
        self.db = cache(lambda: db or connect(_MEMORY_MB, _spill_folder()))
        self._derived: dict[Any, Any] = {}
        self.kept, self._is_small = DerivedFiles(), False
        self._events: Rows | Unmerged
        if extent is Extent.WHOLE:
            self.manifest, self.parquet = ensure_merged(self._spools, on_progress, force)
            self._events = rows = Rows(self.db(), self.parquet)
            self._is_small = rows.file.stat().st_size < _SMALL_BYTES
            if keeps_derived and not self._is_small:
                self.kept = DerivedFiles(self.parquet.parent, file_state(rows.file))
        else:
            self.manifest, self._events = read_excerpt(self._spools, extent, self.db)
        folders, calls = self._spools.own_folders, ring.calls_to_read(self.manifest.most_ranks)
        self.states = progress.in_folders(folders, calls)  # of the ranks that wrote here
        self.memory_samples = memory_samples.in_folders(folders)
        self.unfinished_copies = staging.notes_in(folders)
        self.is_running = self._has_live_ranks()

    @cached_property
    def files(self) -> dict[str, str]:
        """Returns the path of each file in the folders of spools, by its name."""
        folders = ((str(folder), names) for folder, names in self._spools.names.items())
        return {name: f"{folder}/{name}" for folder, names in folders for name in names}

    @property
    def rows(self) -> Rows:
        return self.rows_of("*")

    def rows_of(self, *kinds: str) -> Rows:
        """Returns rows among which are all of these kinds. An excerpt merges only those."""
        return self._events.rows(kinds) if isinstance(self._events, Unmerged) else self._events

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
            for event in self._events.typed(*present):
                found[type(event.data)].append(event)
        self._derived |= found

    def by_rank(self, kind: type[P]) -> Iterator[tuple[int, list[int], list[Typed[P]]]]:
        """Reads a series rank by rank and keeps none of it, so it suits a run of any size."""
        rows = self._rows_with(kind)
        return rows.by_rank(kind) if rows else iter(())

    def table(self, table: Table) -> Rows | None:
        """Builds the table at its first use. It is None if the run has nothing for it."""
        if table not in self._derived:
            rows = self._rows_with(*table.kinds)
            self._derived[table] = rows and build(table, rows, table.unwritten(self), self.kept)
        return self._derived[table]

    def _rows_with(self, *kinds: type[Payload]) -> Rows | None:
        if kinds == (TimeWindow,) and upgrade.has_older_times(self.manifest.format):
            return self._upgraded_times
        names = [kind.kind for kind in kinds]
        return self.rows_of(*names) if self.kinds.intersection(names) else None

    @cached_property
    def _upgraded_times(self) -> Rows:
        return upgrade.times(self.rows)

    def select(self, table: Table, query: str) -> Iterator[Any]:
        """Runs a query of one table, in which the column `place` numbers the rows."""
        if not (rows := self.table(table)):
            return iter(())
        numbered = f"SELECT *, file_row_number AS place FROM {rows.source}"
        return rows.query(f"WITH {table.name} AS NOT MATERIALIZED ({numbered}) FROM ({query})")

    def number(self, table: Table, query: str) -> Any:
        """Returns the first value that a query gives, or 0 if it gives none."""
        return next(self.select(table, query), [0])[0] or 0

    def unreadable(self) -> list[Event]:
        """Returns the built-in events whose fields do not fit their kind, each with a `reason`."""
        present = [kind for kind in _typed_kinds() if kind.kind in self.kinds]

        def find() -> list[Event]:
            return list(self.rows.unreadable(*present).values())

        return self.kept.value("unreadable", list[Event], find)

    def other_files(self) -> bytes:
        """Returns a digest of what the folders of spools hold beside the merged events."""
        spools = self._spools
        own = ((folder, name) for folder in spools.own_folders for name in spools.names[folder])
        states = [file_state(f"{f}/{name}") for f, name in own if not layout.holds_events(name)]
        return digest([list(spools.names.values()), states])

    @cached_property
    def kinds(self) -> set[str]:
        if isinstance(self._events, Unmerged):
            return self._events.kinds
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
        conditions, wanted, kinds = [where], sorted(ranks), list(kinds)
        rows = self.rows_of(*kinds) if kinds else self.rows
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
            return rows.events(condition)
        at = f"list_position(ranks, {wanted[0]})"
        of_rank = f"""(SELECT * REPLACE (us + delays_us[{at}] AS us), writers[{at}] AS writer,
            seqs[{at}] AS seq FROM {rows.source} WHERE {condition})"""
        # A clock can be set back, and a writer's order is its sequence numbers'.
        order = "ORDER BY attempt, max(us) OVER (PARTITION BY writer ORDER BY seq), writer, seq"
        return rows.events(tail=order, source=of_rank)
