"""Tables that take too much memory, or lose ids, each beside the healthy job most like it."""

import types

import pytest
import torch
from launching import JOBS, alarms, cli, cli_json, forked
from torchrec.distributed.embedding_types import EmbeddingComputeKernel as Kernel

import distlog
from distlog.integrations.torchrec import allocation

pytestmark = pytest.mark.slow
CASES = JOBS / "table_cases.py"


def test_large_tables_that_were_not_built_on_meta():
    [finding] = forked(CASES, "not_on_meta").findings
    assert (finding.code, finding.ranks) == ("not_on_meta", [0, 1])
    assert "524.9 MiB" in finding.summary  # 2 x 4,300,000 x 16 floats
    assert forked(CASES, "small_and_not_on_meta").findings == []


def test_one_full_zch_shard_is_named_though_the_table_is_half_empty():
    run = forked(CASES, "one_full_shard")
    finding = run.findings[0]
    assert (finding.code, finding.ranks, finding.tables) == ("zch_overflow", [0], ["t_a"])
    assert "rank 1 is 0% in use" in finding.summary and "input_hash_size" in finding.advice
    assert "100.0%" in cli("evictions", run.path).partition("shards")[2]
    assert alarms(forked(CASES, "roomy_shards")) == []


def test_lengths_of_another_type_stand_before_the_abort_that_they_cause():
    finding = forked(CASES, "lengths_dtype", ranks=3, check=False).findings[0]
    assert (finding.code, finding.ranks, finding.step) == ("feature_order", [2], 5)


def test_plan_says_whose_capacity_it_shows_and_what_the_phases_are():
    text = " ".join(cli("plan", forked(CASES, "healthy").path).split())
    assert "Topology's ddr_cap, at its default. The host has" in text
    assert '"between" is the time from the end of one step' in text


@pytest.mark.parametrize(("distinct", "expected"), [(400, ["zch_overflow"]), (60, [])])
def test_hash_zch_is_read_from_its_scalar_logger(distinct, expected):
    """Its kernel needs a GPU, so a table that hashes by remainder feeds the real logger."""
    metrics = pytest.importorskip("torchrec.modules.hash_mc_metrics")

    def job():
        sizes = {"zch_size": 100, "num_buckets_per_rank": 1, "num_reserved_slots_per_bucket": 0}
        logger = metrics.ScalarLogger(
            "t", frequency=3, start_bucket=0, device="cpu", disable_fallback=False, **sizes
        )
        identities, ids = torch.full((100, 1), -1), torch.arange(distinct)
        for step in range(20):
            distlog.step(step)
            before = identities.clone()
            identities[ids[:100], 0] = ids[:100]
            logger.update(before, identities, ids, ids % 100, ids >= 0, None, None)
            logger(run_type="train", identities=identities)

    run = distlog.testing.run_ranks(job, 1)
    [table] = cli_json("evictions", run.path)["tables"]
    assert (table["method"], table["occupancy"]) == ("hash_zch", min(distinct / 100, 1))
    assert table["unmapped_share"] == max(1 - 100 / distinct, 0)
    assert [finding.code for finding in run.findings] == expected


def test_a_kernels_uvm_cache_is_shared_out_among_its_cached_tables():
    kernel = torch.nn.Module()
    for name in ("lxu_cache_weights", "weights_uvm"):
        kernel.register_buffer(name, torch.empty(1000))
    kinds = [(30, Kernel.FUSED_UVM_CACHING), (50, Kernel.FUSED), (10, Kernel.FUSED_UVM_CACHING)]
    tables = [types.SimpleNamespace(local_rows=rows, compute_kernel=kind) for rows, kind in kinds]
    assert allocation._cache_bytes(tables, kernel) == [3000, 0, 1000]
