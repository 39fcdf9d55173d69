"""A merged run as it stood when it was opened. Nothing that happens to its files changes it."""

import contextlib
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from distlog.analysis import skimming
from distlog.analysis.tables import Table, build
from distlog.events.codec import Payload
from distlog.events.job import Log, Span
from distlog.events.kinds import built_in_kinds
from distlog.merge.database import Connection, connect, literal
from distlog.merge.excerpt import Extent
from distlog.merge.fold import OnProgress
from distlog.merge.manifest import Manifest
from distlog.merge.merged import ensure_merged, merge_excerpt
from distlog.merge.rows import Event, Rows, Typed
from distlog.store import layout, memory_samples, progress, ring, staging
from distlog.store.layout import Writer

P = TypeVar("P", bound=Payload)
T = TypeVar("T")
_ALIVE_SECONDS = 10  # a rank's watchdog writes at least once a second
_SHOWN_AS_STORED = (Log, Span)  # and there may be millions
_SMALL_BYTES = 256 << 10  # in a merged file below this, a query costs more than all its rows


@cache
def _typed_kinds() -> list[type[Payload]]:
    return [kind for kind in built_in_kinds() if kind not in _SHOWN_AS_STORED]


def open_ranks(manifest: Manifest) -> set[int]:
    """Of the last attempt, those that are not known to have ended."""
    last = manifest.attempts[-1:]
    return {rank for one in last for rank in one.partial_ranks if rank not in one.exit_codes}


class Record:
    def __init__(
        self,
        path: Path,
        extent: Extent = Extent.WHOLE,
        on_progress: OnProgress = lambda done: None,
        force: bool = False,
        may_skim: bool = False,
        db: Connection | None = None,
    ) -> None:
        """Many records may share a `db`, which takes longer to start than a small run to read.

        One that `may_skim` gives the series of only some ranks, if the run is very large.
        """
        self.path = path
        with contextlib.ExitStack() as stack:
            if is_excerpt := extent is not Extent.WHOLE:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="distlog-"))
                self.manifest, self.parquet = merge_excerpt(path, extent, Path(scratch))
            else:
                self.manifest, self.parquet = ensure_merged(path, on_progress, force)
            self.rows = Rows(db or connect(), self.parquet)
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
        self.skim = (
            skimming.choose(self.rows.file, self.manifest) if may_skim or is_excerpt else None
        )

    def derived(self, compute: Callable[["Record"], T]) -> T:
        """`compute(self)`, worked out once."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        return self._derived[compute]

    def typed(self, kind: type[P], attempt: int | None = None) -> list[Typed[P]]:
        if kind not in self._derived:
            self._read(kind)
        return [event for event in self._derived[kind] if attempt in (None, event.attempt)]

    def _read(self, kind: type[Payload]) -> None:
        """The other built-in kinds come along where a query costs more than they do."""
        wanted, skim = {kind.kind: kind}, self.skim
        if (self._is_small or skim) and kind.kind in self.kinds:
            unread = (k for k in _typed_kinds() if k not in self._derived)
            wanted = {k.kind: k for k in unread} | wanted
        found: dict[type, list[Typed[Payload]]] = {one: [] for one in wanted.values()}
        if present := [one for name, one in wanted.items() if name in self.kinds]:
            for event in self.rows.typed(*present, where=skim.sql if skim else "true"):
                if not skim or skim.keeps(event):
                    found[type(event.data)].append(event)
        self._derived |= found

    def has_series_of(self, rank: int) -> bool:
        return not self.skim or rank in self.skim.ranks

    def scale(self, attempt: int) -> float:
        """What turns a sum over the ranks whose series were read into one over all ranks."""
        size = next(one.world_size for one in self.manifest.attempts if one.number == attempt)
        return size / max(sum(map(self.has_series_of, range(size))), 1) if self.skim else 1

    def by_rank(self, kind: type[P]) -> Iterator[tuple[int, list[int], list[Typed[P]]]]:
        """Reads a series rank by rank and keeps none of it, so it suits a run of any size."""
        return self.rows.by_rank(kind) if kind.kind in self.kinds else iter(())

    def table(self, table: Table) -> Rows | None:
        """Builds the table at its first use. It is None if the run has nothing of that kind."""
        if not any(kind.kind in self.kinds for kind in table.kinds):
            return None
        if table not in self._derived:
            self._derived[table] = build(table, self.rows, table.unwritten(self))
        return self._derived[table]

    def select(self, table: Table, query: str) -> Iterator[Any]:
        """Runs a query of one table, in which the column `place` numbers the rows."""
        if not (rows := self.table(table)):
            return iter(())
        numbered = f"SELECT *, file_row_number AS place FROM {rows.source}"
        return rows.fetch(f"WITH {table.name} AS NOT MATERIALIZED ({numbered}) FROM ({query})")

    def unreadable(self) -> list[Event]:
        """Returns the built-in events whose fields do not fit their kind, each with a `reason`."""
        present = [kind for kind in _typed_kinds() if kind.kind in self.kinds]
        return list(self.rows.unreadable(*present).values())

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
        own = f"""(SELECT * REPLACE (us + delays_us[{at}] AS us), writers[{at}] AS writer,
            seqs[{at}] AS seq FROM {self.rows.source} WHERE {condition})"""
        # A clock can be set back, and a writer's order is its sequence numbers'.
        order = "ORDER BY attempt, max(us) OVER (PARTITION BY writer ORDER BY seq), writer, seq"
        return self.rows.events(tail=order, source=own)
