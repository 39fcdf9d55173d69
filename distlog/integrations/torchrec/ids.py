"""Profiles ids where they arrive, after the all-to-all, for DISTLOG_IDS."""

import collections
import fnmatch
import math
from collections.abc import Iterator
from typing import Any

from distlog.events.ids import IdProfile
from distlog.events.sharding import (
    DATA_PARALLEL,
    ROW_WISE,
    UNBOUNDED_ROWS,
    Sharding,
    TableConfig,
    unpack,
)
from distlog.integrations.torch import readback
from distlog.integrations.torchrec import describe, jagged
from distlog.integrations.torchrec.id_counting import CountedShard, Counter, Wrapping
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_FIRST_REPORT, _MAX_INTERVAL = 16, 2048  # in batches


def profiler(event: Sharding) -> "Profiler | None":
    patterns = () if INTEGRATION.is_disabled else active().settings.ids
    tables = {
        table.name: table
        for table in event.tables
        if any(fnmatch.fnmatchcase(table.name, pattern) for pattern in patterns)
    }
    return Profiler(event, tables) if tables else None


class Profiler:
    """Counts the ids that reach one sharded module, and reports them now and then."""

    def __init__(self, event: Sharding, tables: dict[str, TableConfig]) -> None:
        self._event, self._tables = event, tables
        self._counters: list[Counter | None] = []  # one for each of the module's lookups
        self._batches = self._reported = 0
        # Before the hook that waits for the last copies from a GPU.
        active().on_finish.insert(0, self._report_at_exit)

    def add(self, sharded: Any, arrived: Any) -> None:
        """`arrived` has a KeyedJaggedTensor for each of the module's lookups."""
        if not self._batches:
            pairs = zip(_lookups(sharded), arrived, strict=False)
            self._counters = [self._counter(lookup, features) for lookup, features in pairs]
        for counter, features in zip(self._counters, arrived, strict=False):
            if counter:
                counter.add(features)
        self._batches += 1
        if self._batches >= self._reported + min(max(self._reported, _FIRST_REPORT), _MAX_INTERVAL):
            self._report()

    def _counter(self, lookup: Any, features: Any) -> Counter | None:
        if not jagged.is_keyed_jagged(features):
            return None
        # A feature comes once for each shard that takes it, in the order of the shards.
        takers = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for tables, _ in describe.kernels([lookup]):
            for table in tables:
                for feature in table.feature_names:
                    takers[feature].append(self._shard(table))
        by_key = [takers[key].popleft() if takers[key] else None for key in features.keys()]  # noqa: SIM118
        return Counter(by_key) if any(by_key) else None

    def _shard(self, table: Any) -> CountedShard | None:
        row_offset, column_offset = describe.shard_offsets(table)
        config = self._tables.get(table.name)
        if not config or column_offset:  # all columns get the same ids, so the first one counts
            return None
        placement = next(p for p in self._event.plan if p.name == table.name)
        id_range = config.logical_rows if config.remapped_by else config.rows
        first_id, wrapping = row_offset, None
        if config.remapped_by == "zch":  # it gets the raw ids
            first_id = 0
        elif config.remapped_by and placement.sharding_type in ROW_WISE:
            offsets = sorted({shard.offsets[0] for shard in unpack(placement.shards)})
            block = math.ceil(table.num_embeddings / len(offsets))
            wrapping = Wrapping(block, len(offsets), offsets.index(row_offset))
            first_id = wrapping.place * block
        return CountedShard(
            table=table.name,
            row_offset=row_offset,
            first_id=first_id,
            wrapping=wrapping,
            id_range=id_range if id_range and id_range < UNBOUNDED_ROWS else None,
            is_replica=placement.sharding_type == DATA_PARALLEL or self._event.global_ranks,
        )

    @guarded
    def _report_at_exit(self) -> None:
        if readback.is_idle_at_exit():
            self._report()

    @guarded
    def _report(self) -> None:
        if self._batches == self._reported:
            return
        self._reported = batches = self._batches
        where, step = self._event, active().steps.number

        def record(shards: list[Any]) -> None:
            profile = IdProfile(
                call=where.call, module=where.module, batches=batches, shards=shards
            )
            active().observe(profile, step)

        for counter in filter(None, self._counters):
            counter.summarise(record)


def _lookups(sharded: Any) -> Iterator[Any]:
    """Yields the module's lookups, which under ITEP or ZCH belong to a collection inside it."""
    held = (vars(module).get("_lookups") for module in sharded.modules())
    return iter(next(filter(None, held), ()))


INTEGRATION = Integration.called_by_others("torchrec.ids", "torchrec")
