"""`distlog plan --why`, `diff` and `replan`."""

import runpy

import pytest
import torch
from launching import EXAMPLES, JOBS, alarms, cli, cli_json, forked, python, torchrun
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.types import BoundsCheckMode, CacheAlgorithm, CacheParams
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

import distlog
from distlog.store.layout import RunError

pytestmark = pytest.mark.slow

MLPERF = JOBS / "mlperf_plan.py"


def placements(plan):
    return {
        table["name"]: (table["sharding_type"], table["compute_kernel"], table["shards"])
        for table in plan["tables"]
    }


def plan_model(dense_gib=0, constraints=None, **planner):
    """Bags and sequences, with several features on one table, for 4 GPUs of 16 GiB."""
    meta = torch.device("meta")
    bags = [
        EmbeddingBagConfig(10**7 // i, 64 * i, f"bag_{i}", feature_names=[f"f{i}", f"g{i}"])
        for i in range(1, 6)
    ]
    sequences = [EmbeddingConfig(10**7, 128, "history", feature_names=["history"])]
    model = torch.nn.ModuleDict(
        {
            "tower": torch.nn.ModuleDict({"bags": EmbeddingBagCollection(bags, device=meta)}),
            "sequences": EmbeddingCollection(sequences, device=meta),
            "dense": torch.nn.Linear(1 << 14, max(int(dense_gib * (1 << 14)), 1), device=meta),
        }
    )
    topology = Topology(world_size=4, compute_device="cuda", hbm_cap=16 << 30)
    sharders = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
    EmbeddingShardingPlanner(topology, constraints=constraints, **planner).plan(model, sharders)


def recorded(**arguments):
    return distlog.testing.run_ranks(lambda: plan_model(**arguments), 1, check=False)


@pytest.mark.parametrize("option", ["--true-pooling", "--balanced"])
def test_replan_reproduces_mlperf_under_another_hash_seed(option):
    python(MLPERF, option, PYTHONHASHSEED=7).wait()
    again = cli_json("replan")
    assert (again["reproduced"], again["replaced"]) == (True, [])
    assert placements(again) == placements(cli_json("plan"))


def test_replan_replays_what_a_large_dense_part_reserved():
    small, large = recorded(), recorded(dense_gib=1.8)
    assert placements(cli_json("plan", small.path)) != placements(cli_json("plan", large.path))
    assert placements(cli_json("replan", large.path)) == placements(cli_json("plan", large.path))


def test_replan_rebuilds_constraints_and_settings():
    cached = ParameterConstraints(
        compute_kernels=["fused_uvm_caching"],
        cache_params=CacheParams(algorithm=CacheAlgorithm.LFU, load_factor=0.1),
        bounds_check_mode=BoundsCheckMode.FATAL,
    )
    constraints = {"bag_1": cached, "bag_2": ParameterConstraints(pooling_factors=[20.0, 3.0])}
    run = recorded(
        constraints=constraints,
        partitioner=GreedyPerfPartitioner(SortBy.PERF, balance_modules=True),
        proposer=GreedyProposer(threshold=3),
    )
    again = cli_json("replan", run.path)
    assert (again["reproduced"], again["replaced"]) == (True, [])
    pasted = {}
    exec(again["constraints"], pasted)
    assert pasted["constraints"] == constraints


def test_replan_names_what_it_replaced():
    class Mine(GreedyProposer):
        pass

    assert "Replaced the proposer Mine" in cli("replan", recorded(proposer=Mine()).path)


def test_replan_answers_for_another_machine():
    run = recorded()
    plan = cli_json("replan", run.path, "--world-size=2", "--hbm=40", "--batch-size=64")
    assert (plan["world_size"], plan["batch_size"]) == (2, 64)
    assert [rank["capacity_bytes"] for rank in plan["ranks"]] == [40 << 30] * 2
    assert cli_json("replan", run.path, "--device=cpu")["device"] == "cpu"
    with pytest.raises(RunError, match="does not divide"):
        cli("replan", run.path, "--local-world-size=3")
    with pytest.raises(RunError, match="measured no batches"):
        cli("replan", run.path, "--observed")


def test_a_reservation_larger_than_the_gpu_is_the_cause():
    finding = recorded(dense_gib=4).findings[0]
    assert finding.code == "no_plan"
    assert "24.0 GiB for the dense part" in finding.evidence[0]  # TorchRec counts it six times


def test_the_advised_hbm_gives_room():
    names = [*(f"bag_{i}" for i in range(1, 6)), "history"]
    in_hbm = {name: ParameterConstraints(compute_kernels=["fused"]) for name in names}
    run = recorded(dense_gib=2, constraints=in_hbm)
    advised = run.findings[0].advice.partition("hbm_cap=")[2].partition(" << 30")[0]
    assert cli_json("replan", run.path, f"--hbm={advised}GiB")["error"] is None
    assert cli_json("replan", run.path, f"--hbm={int(advised) - 1}GiB", code=1)["error"]


def test_observed_replan_counts_the_fused_optimizer():
    run = forked(JOBS / "faults.py", "optimizer_bytes")
    assert cli_json("replan", run.path)["reproduced"]
    assert "does not fit" in cli("replan", run.path, "--observed", code=1)


def test_why_lists_options_constraints_and_defaults():
    run = recorded(constraints={"bag_1": ParameterConstraints(sharding_types=["row_wise"])})
    [answer] = cli_json("plan", run.path, "--why", "bag_1")["tables"]
    assert {option["sharding_type"] for option in answer["options"]} == {"row_wise"}
    assert sum(option["chosen"] for option in answer["options"]) == 1
    assert "table_wise" in answer["removed"][0]
    assert "batch size 512" in answer["defaults"]
    with pytest.raises(RunError, match="did you mean history"):
        cli("plan", run.path, "--why", "histroy")


def test_diff_of_a_grown_table_is_one_input():
    before, after = forked(MLPERF, ranks=1), forked(MLPERF, "--grow", "cat_0", ranks=1)
    found = cli_json("diff", before.path, after.path)
    assert found["inputs"] == [
        {"name": "tables.cat_0.rows", "before": 4 * 10**7, "after": 4 * 10**8}
    ]
    for move in found["tables"]:
        replicated = move["after"]["sharding_type"] == "data_parallel"
        assert move["changes_optimizer_keys"] == replicated
    assert len(cli("diff", before.path, after.path).splitlines()) < 40
    assert cli_json("diff", before.path, before.path)["tables"] == []


def test_the_printed_constraints_balance_the_dlrm(tmp_path):
    torchrun(EXAMPLES / "dlrm.py", "--steps=4").wait()
    assert "pooling_mismatch" in [finding.code for finding in distlog.load().findings]
    (tmp_path / "given.py").write_text(cli_json("replan", "--observed")["constraints"])
    assert runpy.run_path("given.py")["constraints"]["cat_20"].pooling_factors == [100]
    torchrun(EXAMPLES / "dlrm.py", "--steps=4", "--constraints=given.py").wait()
    lookups = [rank["lookups"] for rank in cli_json("plan")["ranks"]]
    assert sum(lookups) == 214 * 256 * 2
    assert max(lookups) <= 1.15 * sum(lookups) / 2
    assert alarms(distlog.load()) == []


def test_replan_reproduces_a_plan_with_feature_processors():
    def job():
        tables = [EmbeddingBagConfig(10**6, 64, name, feature_names=[name]) for name in "ab"]
        bags = EmbeddingBagCollection(tables, is_weighted=True, device=torch.device("meta"))
        weights = PositionWeightedModuleCollection({"a": 10, "b": 10})
        model = torch.nn.ModuleDict({"bags": FeatureProcessedEmbeddingBagCollection(bags, weights)})
        planner = EmbeddingShardingPlanner(Topology(world_size=4, compute_device="cuda"))
        planner.plan(model, [FeatureProcessedEmbeddingBagCollectionSharder()])

    distlog.testing.run_ranks(job, 1)
    assert placements(cli_json("replan")) == placements(cli_json("plan"))
