"""A UVM cache needs a GPU, so a kernel with FBGEMM's attributes stands in for one."""

import types

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from launching import cli, cli_json
from made_up import WHERE, MadeUp, applied, batch
from torchrec.distributed.embedding_types import EmbeddingComputeKernel as Kernel

from distlog.events import ids
from distlog.events.tables import UvmCache
from distlog.integrations.torchrec import allocation, uvm_caches
from distlog.testing import run_ranks


@pytest.mark.parametrize("is_counting", [True, False])
def test_fbgemms_counters_are_read_where_the_job_keeps_them(monkeypatch, is_counting):
    counters = torch.zeros(6, dtype=torch.int64)
    counters[fbgemm.UVMCacheStatsIndex.num_requested_indices] = 400
    counters[fbgemm.UVMCacheStatsIndex.num_unique_misses] = 30
    kernel = types.SimpleNamespace(
        gather_uvm_cache_stats=is_counting,
        uvm_cache_stats=counters,
        lxu_cache_weights=torch.empty(200, 16),
        prefetch_stream=None,
    )
    kinds = {"a": Kernel.FUSED_UVM_CACHING, "b": Kernel.FUSED}
    tables = [
        types.SimpleNamespace(name=name, local_rows=1000, compute_kernel=kind)
        for name, kind in kinds.items()
    ]

    def job():
        monkeypatch.setattr(allocation, "fused_kernels", lambda sharded: [(tables, kernel, 0.1)])
        uvm_caches.Caches(applied(a=0, b=0)).before_lookup(None, evaluating=False)

    [event] = run_ranks(job, 1).events(UvmCache.kind)
    assert (event.data["tables"], event.data["uncached_tables"]) == (["a"], ["b"])
    counts = (event.data.get("lookups"), event.data.get("misses"))
    assert counts == ((400, 30) if is_counting else (None, None))


def cached(**counts):
    """A quarter of the kernel's lookups are for the cached table."""
    shape = {"tables": ["a"], "uncached_tables": ["b"], "table_rows": 1000, "cache_rows": 200}
    made = MadeUp().add(applied(a=0, b=0)).add(batch(a=1, b=3), 0)
    return made.add(UvmCache(**WHERE, **shape, **counts), 1, [0])


def test_the_miss_rate_is_that_of_the_cached_tables_and_stands_beside_the_prediction():
    text = " ".join(cli("plan", cached(lookups=400, misses=30).load().path).split())
    assert "a on rank 0, 20% of the rows: miss rate 30.0%, predicted 80.0%" in text


def test_profiled_ids_make_the_prediction():
    curve = {"by_lookups": [(1, 100)], "misses": [(200, 25), (1000, 10)]}
    seen = ids.ShardIds(table="a", row_offset=0, lookups=100, distinct_ids=10, **curve)
    made = cached(lookups=400, misses=30).add(
        ids.IdProfile(**WHERE, batches=1, shards=[seen]), 1, [0]
    )
    [cache] = cli_json("plan", made.load().path)["caches"]
    assert (cache["predicted_miss_rate"], cache["predicted_from"]) == (pytest.approx(0.25), "ids")


def test_a_cache_that_counts_nothing_says_how_to_turn_that_on():
    text = " ".join(cli("plan", cached().load().path).split())
    assert "miss rate not counted" in text and "gather_uvm_cache_stats" in text
