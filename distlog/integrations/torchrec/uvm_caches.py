"""Reads the counters of FBGEMM's UVM caches. Turning them on would change the job's kernels."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from distlog.events.sharding import UVM_CACHING, Sharding
from distlog.events.tables import UvmCache
from distlog.integrations.torch import module_calls, readback
from distlog.integrations.torch.tensors import leaves
from distlog.integrations.torchrec import allocation
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_REQUESTED, _UNIQUE_MISSES = 1, 3  # places in FBGEMM's UVMCacheStatsIndex


class Caches:
    def __init__(self, event: Sharding) -> None:
        self._event, self._batches = event, 0

    def before_lookup(self, sharded: Any, evaluating: bool) -> None:
        self._batches += 1
        if not active().steps.is_due(self._batches - 1) or module_calls.is_tracing():
            return
        for tables, kernel, _ in allocation.fused_kernels(sharded):
            if cache := self._describe(tables, kernel):
                if kernel.gather_uvm_cache_stats:
                    _record_counts(cache, kernel)
                elif self._batches == 1:
                    active().observe(cache)

    def _describe(self, tables: list[Any], kernel: Any) -> UvmCache | None:
        cached = [table for table in tables if table.compute_kernel.value == UVM_CACHING]
        if not (cached and kernel.lxu_cache_weights.numel()):
            return None
        names = {table.name for table in cached}
        return UvmCache(
            call=self._event.call,
            module=self._event.module,
            tables=sorted(names),
            uncached_tables=sorted({table.name for table in tables} - names),
            table_rows=sum(int(table.local_rows) for table in cached),
            cache_rows=len(kernel.lxu_cache_weights),
        )


def watcher(sharded: Any, event: Sharding) -> Caches | None:
    has_cache = any(table.compute_kernel == UVM_CACHING for table in event.plan)
    return Caches(event) if has_cache and not INTEGRATION.is_disabled else None


def _record_counts(cache: UvmCache, kernel: Any) -> None:
    step = active().steps.number

    def record(counts: list[int]) -> None:
        cache.lookups, cache.misses = counts[_REQUESTED], counts[_UNIQUE_MISSES]
        active().observe(cache, step)

    with leaves.unseen(), _on(kernel.prefetch_stream):
        readback.later(kernel.uvm_cache_stats, record)


@contextlib.contextmanager
def _on(stream: Any) -> Iterator[None]:
    """A prefetch makes the counters anew on its own stream, where their copy must follow it."""
    if stream is None:
        yield
        return
    cuda = sys.modules["torch"].cuda
    with cuda.device(stream.device), cuda.stream(stream):
        yield


INTEGRATION = Integration.called_by_others("torchrec.uvm_caches", "torchrec")
