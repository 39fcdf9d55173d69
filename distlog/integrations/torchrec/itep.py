"""Records in-training embedding pruning: its settings, and the rows that each pass evicts."""

from collections.abc import Iterator
from typing import Any

from distlog.events.training import Eviction, Itep, PrunedTable, ShardEviction
from distlog.integrations.torchrec import describe
from distlog.recording.guard import guarded
from distlog.recording.patching import when_imported, wrap
from distlog.recording.recorder import active


def install() -> None:
    when_imported("torchrec.modules.itep_modules", _attach_passes)
    when_imported("torchrec.modules.itep_embedding_modules", _attach_collections)


def _attach_collections(module: Any) -> None:
    def wrapper(original: Any) -> Any:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _record_settings(self)

        return init

    wrap(module.ITEPEmbeddingBagCollection, "__init__", wrapper)
    wrap(module.ITEPEmbeddingCollection, "__init__", wrapper)


@guarded
def _record_settings(collection: Any) -> None:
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
    def wrapper(original: Any) -> Any:
        def print_stats(self: Any, offsets: Any, total: Any, cur_iter: int) -> None:
            original(self, offsets, total, cur_iter)
            _record_pass(self, offsets, cur_iter)

        return print_stats

    # Upstream's own figure per table, table_to_pruned_ratio, is always empty.
    wrap(module.GenericITEPModule, "print_itep_eviction_stats", wrapper)


def _pruned_shards(itep: Any) -> Iterator[tuple[int, Any]]:
    """Each buffer's index with its shard. A rank's column-wise shards share one buffer."""
    tables = {t.name: t for held, _ in describe.kernels(itep.lookups) for t in held}
    return ((index, tables[name]) for index, name in itep.idx_to_table_name.items())


@guarded
def _record_pass(itep: Any, offsets: Any, iteration: int) -> None:
    edges = offsets.tolist()  # TorchRec has just read each of them, so this waits for nothing
    logical = itep.buffer_offsets_list
    shards = [
        ShardEviction(
            table=table.name,
            row_offset=describe.shard_offsets(table)[0],
            rows=int(table.local_rows),
            logical_rows=int(logical[index + 1] - logical[index]),
            evicted_rows=int(edges[index + 1] - edges[index]),
        )
        for index, table in _pruned_shards(itep)
    ]
    active().emit(Eviction(method="itep", iteration=int(iteration), shards=shards))
