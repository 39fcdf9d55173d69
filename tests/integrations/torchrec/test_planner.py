"""The record of a planner call, checked against the planner's own objects."""

import runpy
import sys
from unittest import mock

import pytest
from launching import JOBS, cli, cli_json, python
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner

import distlog
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow

MLPERF = str(JOBS / "mlperf_plan.py")


def plan_mlperf(*arguments):
    sys.argv = [MLPERF, *arguments]
    return runpy.run_path(MLPERF)["planner"]


@pytest.mark.every_torch
def test_estimates_options_and_partitioner_calls_are_the_planner_s_own():
    def job():
        partition = GreedyPerfPartitioner.partition
        calls = []

        def counting(self, *args, **kwargs):
            calls.append(1)
            return partition(self, *args, **kwargs)

        with mock.patch.object(GreedyPerfPartitioner, "partition", counting):
            planner = plan_mlperf("--true-pooling")
        shards = {
            option.name: [
                [s.rank, s.size, s.storage.hbm + s.storage.ddr, s.perf.total, s.perf.fwd_compute]
                for s in option.shards
            ]
            for option in planner._best_plan
        }
        options = sum(len(own) for own in planner._proposers[0]._sharding_options_by_fqn.values())
        distlog.event("truth", shards=shards, calls=len(calls), options=options)

    run = run_ranks(job, 1)
    [truth], [call], plan = run.events("truth"), run.events("torchrec.planner"), cli_json("plan")
    assert {
        table["name"]: [
            [
                *(s[field] for field in ("rank", "sizes", "estimated_bytes")),
                pytest.approx(s["estimated_ms"], rel=1e-3),
                pytest.approx(s["estimated_terms_ms"]["fwd_compute"], rel=1e-3),
            ]
            for s in table["shards"]
        ]
        for table in plan["tables"]
    } == truth.data["shards"]
    assert plan["partitioner"] == {
        "name": "GreedyPerfPartitioner",
        "settings": {"sort_by": "storage", "balance_modules": False},
        "calls": truth.data["calls"],
    }
    data = call.data
    assert sum(len(table["options"]) for table in data["candidates"]) == truth.data["options"]
    assert (data["batch_size"], data["topology"]["world_size"]) == (8192, 8)
    assert data["topology"]["capacity"][0]["hbm_bytes"] == 80 << 30
    assert data["constraints"]["cat_20"] == {"pooling_factors": [100.0]}
    assert data["reservation"]["policy"]["settings"]["percentage"] == 0.05
    assert [sharder["name"] for sharder in data["sharders"]] == ["EmbeddingBagCollectionSharder"]
    assert "GreedyProposer" in [proposer["name"] for proposer in data["proposers"]]
    assert plan["estimators"] == ["EmbeddingPerfEstimator", "EmbeddingStorageEstimator"]


def test_a_plain_python_script_s_plan_reads_in_100_columns():
    job = python(MLPERF).wait()
    planned = {line.split()[0]: line.split()[1] for line in job.stdout.splitlines()}
    assert len(planned) == 26
    assert {t["name"]: t["sharding_type"] for t in cli_json("plan")["tables"]} == planned
    text = cli("plan")
    assert planned.keys() <= set(text.split())
    assert max(map(len, text.splitlines())) <= 100


def test_the_balanced_partitioner_is_named_with_its_settings():
    run_ranks(lambda: plan_mlperf("--balanced"), 1)
    partitioner, text = cli_json("plan")["partitioner"], cli("plan")
    assert partitioner["name"] == "MemoryBalancedPartitioner"
    assert partitioner["settings"].items() >= {"max_search_count": 4, "tolerance": 0.05}.items()
    assert "MemoryBalancedPartitioner" in text and "tolerance" in text
    assert max(map(len, text.splitlines())) <= 100
