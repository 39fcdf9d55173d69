"""The clock of `sync()`, the tables' checksums and a cache's counters are read with no sync."""

import types

import torch
from on_gpus import on_gpus


def test_replicas_and_caches_are_read_with_no_sync():
    def job(rank):
        from distlog.events.tables import UvmCache
        from distlog.integrations.torch import readback
        from distlog.integrations.torchrec import allocation, replication, uvm_caches

        root, weight = torch.nn.Module(), torch.empty(1_000_000, 64, device="cuda")
        root._device, root._env = weight.device, types.SimpleNamespace(sharding_pg=None)
        table = types.SimpleNamespace(name="t", local_metadata=None)
        allocation.readable_weights = lambda sharded: [(table, weight)]
        event = types.SimpleNamespace(global_ranks=True, call=0, module="bags", tables=[])
        watcher = replication.watcher(root, event)
        replication.follow(root, 0)
        counters = torch.empty(6, dtype=torch.int64, device="cuda")
        kernel = types.SimpleNamespace(
            uvm_cache_stats=counters, prefetch_stream=torch.cuda.Stream()
        )
        cache = UvmCache(call=0, module="bags", tables=["t"], table_rows=10, cache_rows=2)
        held = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(2):
            watcher.before_lookup(root, evaluating=False)
        replication._wrap_sync(lambda self: None)(root)
        uvm_caches._record_counts(cache, kernel)
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        readback.drain()
        return torch.cuda.max_memory_allocated() - held

    outcome = on_gpus(job, 1)
    assert outcome.results[0] < 2 << 20
    kinds = ("torchrec.table_sums", "torchrec.sync", "torchrec.uvm_cache")
    assert [len(outcome.run.events(kind)) for kind in kinds] == [2, 1, 1]
