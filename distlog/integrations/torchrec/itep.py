"""Records in-training embedding pruning: its settings, and the rows that each pass evicts."""

import sys
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from distlog.events.timing import PRUNING
from distlog.events.training import (
    Eviction,
    Itep,
    ItepState,
    PrunedTable,
    Remapping,
    ShardEviction,
    Unmapped,
)
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torch.tensors import pieces
from distlog.integrations.torchrec import describe
from distlog.recording.integration import Integration
from distlog.recording.patching import after, before, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import itep_collections

_have_reset: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules, in their current pass


def _attach_collections(module: Any) -> None:
    for collection in itep_collections(module):
        wrap(collection, "__init__", after(_record_settings))


def _record_settings(result: object, collection: Any, *args: Any, **kwargs: Any) -> None:
    itep = collection._itep_module
    logical = itep.table_name_to_unpruned_hash_sizes
    tables = [
        PrunedTable(name=c.name, rows=int(c.num_embeddings), logical_rows=int(logical[c.name]))
        for c, _ in describe.configs(collection)
        if c.name in logical
    ]
    interval = int(itep.pruning_interval)
    active().emit(Itep(enabled=bool(itep.enable_pruning), pruning_interval=interval, tables=tables))


def _attach_passes(module: Any) -> None:
    wrap(module.GenericITEPModule, "__init__", after(_observe_calls))
    # Upstream's own figure per table, table_to_pruned_ratio, is always empty.
    wrap(module.GenericITEPModule, "print_itep_eviction_stats", after(_record_pass))
    wrap(module.GenericITEPModule, "reset_weight_momentum", before(_note_reset))
    if hasattr(module, "log_itep_checkpoint_load"):  # stubs from TorchRec 1.7 on, bound at import
        wrap(module, "log_itep_checkpoint_save", before(_record_save))
        wrap(module, "log_itep_checkpoint_load", before(_record_load))


def _note_reset(itep: Any, *args: Any, **kwargs: Any) -> None:
    _have_reset.add(itep)


def _record_save(metadata: Any = None, *args: Any, **kwargs: Any) -> None:
    """TorchRec reports each of a table's two buffers."""
    if metadata and metadata["saved_tables"] and metadata["suffix"] == "_itp_address_lookup":
        active().observe(ItepState(saved_tables=metadata["saved_tables"].split(",")))


def _record_load(metadata: Any = None, *args: Any, **kwargs: Any) -> None:
    if metadata:
        missing = [key for key in metadata["missing_keys"].split(",") if key]
        if (loaded := int(metadata["num_loaded_keys"])) or missing:
            active().observe(ItepState(loaded_keys=loaded, missing_keys=missing))


def _observe_calls(result: object, itep: Any, *args: Any, **kwargs: Any) -> None:
    if itep.lookups:
        module_calls.observe(itep, _UnmappedIds())


def _pruned_shards(itep: Any) -> Iterator[tuple[int, Any]]:
    """Yields each buffer's index with its shard. A rank's column-wise shards share one buffer."""
    tables = {t.name: t for held, _ in describe.kernels(itep.lookups) for t in held}
    return ((index, tables[name]) for index, name in itep.idx_to_table_name.items())


def _record_pass(result: object, itep: Any, *args: Any, **kwargs: Any) -> None:
    offsets, _, iteration, *_ = (*args, *kwargs.values())
    logical, step = itep.buffer_offsets_list, active().steps.number
    bytes_an_id = describe.itep_bytes_an_id(itep)
    shards, used, indices, resets_rows = [], [], [], itep in _have_reset
    _have_reset.discard(itep)
    for index, table in _pruned_shards(itep):
        start, end = int(logical[index]), int(logical[index + 1])
        used.append(_rows_in_use(itep.address_lookup[start:end], itep.row_util[start:end]))
        indices.append(index)
        shards.append(
            ShardEviction(
                table=table.name,
                row_offset=describe.shard_offsets(table)[0],
                rows=int(table.local_rows),
                logical_rows=end - start,
                evicted_rows=0,
                buffer_bytes=(end - start) * bytes_an_id,
            )
        )

    def record(numbers: list[int]) -> None:
        counts, edges = numbers[: len(shards)], numbers[len(shards) :]
        for shard, count, index in zip(shards, counts, indices, strict=True):
            shard.used_rows, shard.evicted_rows = count, edges[index + 1] - edges[index]
        event = Eviction(method="itep", iteration=int(iteration), shards=shards)
        event.resets_rows = resets_rows
        active().observe(event, step)

    torch = sys.modules["torch"]
    readback.later(torch.cat([torch.stack(used), offsets]), record)


def _rows_in_use(rows: Any, uses: Any) -> Any:
    """Every row always has an id, so this counts the rows whose id ITEP has seen."""
    return pieces.count(lambda row, use: (row != 0) & (use > 0), rows, uses)


class _UnmappedIds:
    """Observes one ITEP module's calls. It gets one for each sharding type in an iteration."""

    def __init__(self) -> None:
        self._first: int | None = None

    def __call__(self, itep: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        if module_calls.is_tracing():
            return None
        iteration = int(args[1] if len(args) > 1 else kwargs["cur_iter"])
        self._first = min(iteration, iteration if self._first is None else self._first)
        sampled = active().steps.is_due(iteration - self._first, iteration)
        pruned_before, began = itep.last_pruned_iter, perf_counter()

        def finish(features: Any) -> None:
            has_pruned = itep.last_pruned_iter == iteration
            if has_pruned and pruned_before != iteration:
                active().timeline.delays.add_pause(PRUNING, perf_counter() - began)
            if features is not module_calls.FAILED and (sampled or has_pruned):
                _count_unmapped(itep, features, iteration)

        return finish if itep.enable_pruning and itep.feature_table_map else None


def _count_unmapped(itep: Any, features: Any, iteration: int) -> None:
    edges, step = features.offset_per_key(), active().steps.number  # ITEP has computed them
    spans = [
        (itep.idx_to_table_name[itep.feature_table_map[key]], start, end)
        for key, start, end in zip(features.keys(), edges, edges[1:], strict=False)
        if key in itep.feature_table_map
    ]

    def record(counts: list[int]) -> None:
        tables = [
            Unmapped(table=name, ids=end - start, unmapped=count)
            for (name, start, end), count in zip(spans, counts, strict=True)
        ]
        active().observe(Remapping(method="itep", iteration=iteration, tables=tables), step)

    if spans:
        rows = features.values()
        counts = [pieces.count(lambda row: row == 0, rows[start:end]) for _, start, end in spans]
        readback.later(sys.modules["torch"].stack(counts), record)


INTEGRATION = Integration(
    "torchrec.itep",
    {
        "torchrec.modules.itep_modules": _attach_passes,
        "torchrec.modules.itep_embedding_modules": _attach_collections,
    },
)
