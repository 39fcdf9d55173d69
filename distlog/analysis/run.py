"""The public face of a run."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb

from distlog.analysis.findings import diagnose
from distlog.analysis.findings.finding import Finding
from distlog.analysis.locate import find_run
from distlog.analysis.plans import Plan, all_plans
from distlog.analysis.record import Record
from distlog.analysis.sql import ask
from distlog.analysis.tensors.summaries import TensorSummary, tensors
from distlog.analysis.training.evictions import TableEvictions, evictions
from distlog.merge.manifest import read_manifest
from distlog.merge.rows import Event
from distlog.store.layout import RunError


class Run:
    """A run as it stood when it was first read. Get one from `load`, `gather` or `run_ranks`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def _record(self) -> Record:
        try:
            return Record(self.path)
        except (OSError, duckdb.Error) as error:
            raise RunError(f"cannot read {self.path}: {error}") from error

    def events(
        self,
        kind: str | None = None,
        *,
        rank: int | Iterable[int] | None = None,
        step: int | None = None,
        attempt: int | None = None,
    ) -> list[Event]:
        """Events in time order; equal ones of several ranks stand once. `kind` may hold a `*`."""
        ranks = [rank] if isinstance(rank, int) else map(int, rank or ())
        steps = None if step is None else (step, step)
        return list(self._record.events([kind] if kind else (), ranks, steps, attempt))

    @property
    def plans(self) -> list[Plan]:
        """Each plan that was made or applied, oldest first."""
        return [sourced.plan for sourced in self._record.derived(all_plans)]

    @property
    def evictions(self) -> list[TableEvictions]:
        """Each pruned table with its passes, most evictions first."""
        return self._record.derived(evictions)

    def tensors(
        self, module: str = "*", *, rank: int | None = None, step: int | None = None
    ) -> list[TensorSummary]:
        """Watched outputs and gradients, in order. `.load()` gives one that was kept."""
        steps = None if step is None else (step, step)
        return tensors(self._record, [module], [] if rank is None else [rank], steps)

    @property
    def findings(self) -> list[Finding]:
        """What `distlog doctor` prints, the root cause first."""
        return diagnose(self._record)

    def sql(self, query: str) -> list[dict[str, Any]]:
        """The rows of a DuckDB query over the views that `distlog sql` has, by column name."""
        with ask([self._record], query) as answer:
            return list(answer.dicts())


def load(path: str | os.PathLike[str] | None = None) -> Run:
    """Opens a run by its directory, name or URL, or the newest in a directory or DISTLOG_DIR."""
    try:
        found = find_run(path).absolute()
        read_manifest(found)  # a newer format should fail here, not at first use
    except OSError as error:
        raise RunError(f"cannot read the run: {error}") from error
    return Run(found)
