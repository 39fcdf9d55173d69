"""Measures the bytes that a sharded module really holds. `state_dict()` would fire hooks."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from distlog.events.measured import AllocatedShard, Allocation
from distlog.events.sharding import UVM_CACHING, Sharding
from distlog.integrations.torchrec import describe
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.recording.torch_versions import learning_rate

# Asking an SSD or key-value kernel for its weights flushes it and takes a snapshot.
_FUSED, _DENSE = "SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen"
# The cached rows and their tags, and an index with an entry for each row of the tables.
_CACHE = re.compile(r"lxu_|cache_index_table_map")


def _kernels(sharded: Any) -> Iterator[tuple[list[Any], Any, bool]]:
    for module in sharded.modules():
        for tables, kernel in describe.kernels(vars(module).get("_lookups", ())):
            names = {cls.__name__ for cls in type(kernel).__mro__}
            if names & {_FUSED, _DENSE}:
                yield tables, kernel, _FUSED in names


def as_float32(rate: float) -> float:
    return float(f"{rate:.6g}")


def fused_kernels(sharded: Any) -> Iterator[tuple[list[Any], Any, float]]:
    """Yields each fused kernel with its tables and its learning rate."""
    for tables, kernel, fused in _kernels(sharded):
        if fused:
            yield tables, kernel, as_float32(learning_rate(kernel))


def readable_weights(sharded: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each fused shard with its weights. Those of a UVM table may be stale or far away."""
    for tables, kernel, fused in _kernels(sharded):
        if fused:
            for table, weight in zip(tables, kernel.split_embedding_weights(), strict=True):
                if "uvm" not in table.compute_kernel.value and weight.numel():
                    yield table, weight


def learning_rates(sharded: Any) -> dict[str, float]:
    if INTEGRATION.is_disabled:
        return {}
    return {table.name: rate for tables, _, rate in fused_kernels(sharded) for table in tables}


@guarded
def record(sharded: Any, event: Sharding) -> None:
    if INTEGRATION.is_disabled:
        return
    itep_bytes, rates, shards = _itep_bytes(sharded), learning_rates(sharded), []
    for tables, kernel, fused in _kernels(sharded):
        optimizer = describe.value(kernel.optimizer) if fused else None
        # Empty under SGD, which has no state.
        states = kernel.split_optimizer_states() if optimizer not in (None, "none") else []
        weights = kernel.split_embedding_weights()
        caches = _cache_bytes(tables, kernel)
        shards += [
            AllocatedShard(
                table=table.name,
                offsets=describe.shard_offsets(table),
                weight_bytes=weights[index].nbytes,
                optimizer_bytes=sum(state.nbytes for state in states[index]) if states else 0,
                itep_bytes=itep_bytes.pop(table.name, 0),
                cache_bytes=caches[index],
                optimizer=optimizer,
                learning_rate=rates.get(table.name),
                settings=_settings(kernel, optimizer) if optimizer else {},
            )
            for index, table in enumerate(tables)
        ]
    memory = _device_memory(event.device, getattr(sharded, "_device", None))
    active().emit(
        Allocation(call=event.call, module=event.module, device_memory_bytes=memory, shards=shards)
    )


def _settings(kernel: Any, optimizer: str) -> dict[str, float]:
    names = ["eps", "weight_decay"] if optimizer != "exact_sgd" else []
    if "adam" in optimizer or "lamb" in optimizer:
        names += ["beta1", "beta2"]
    return {name: float(getattr(kernel.optimizer_args, name)) for name in names}


def _cache_bytes(tables: list[Any], kernel: Any) -> list[int]:
    """A kernel has one cache for all of its cached tables, and sizes it by their rows."""
    whole = sum(buffer.nbytes for name, buffer in kernel.named_buffers() if _CACHE.match(name))
    rows = [t.local_rows if t.compute_kernel.value == UVM_CACHING else 0 for t in tables]
    return [whole * table_rows // max(sum(rows), 1) for table_rows in rows]


def _itep_bytes(sharded: Any) -> dict[str, int]:
    found = {}
    for module in sharded.modules():
        for index, name in vars(module).get("idx_to_table_name", {}).items():
            ids = module.buffer_offsets_list[index + 1] - module.buffer_offsets_list[index]
            found[name] = ids * describe.itep_bytes_an_id(module)
    return found


def _device_memory(device_type: str, device: Any) -> int | None:
    if device_type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cuda = sys.modules["torch"].cuda
    if device_type == "cuda" and cuda.is_initialized():
        return int(cuda.get_device_properties(device).total_memory)
    return None


INTEGRATION = Integration.called_by_others("torchrec.allocation", "torchrec")
