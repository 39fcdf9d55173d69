"""What a plan alone does not show: other tables, replicas, proposers and bad batches."""

import json
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import alarms, cli, cli_json
from small_model import collection_on_cpu
from torch import nn
from torch.distributed import _remote_device
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel, model_parallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from versions import needs

from distlog.testing import run_ranks

CPU, META = torch.device("cpu"), torch.device("meta")
SHARDERS = [EmbeddingBagCollectionSharder()]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        tables = [EmbeddingBagConfig(50, 16, f"t_{key}", feature_names=[key]) for key in "ab"]
        self.bags, self.top = EmbeddingBagCollection(tables, device=META), nn.Linear(32, 1)

    def forward(self, features):
        return self.top(self.bags(features).values()).square().mean()


def plan_for(model, ranks=2):
    whole = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in ("t_a", "t_b")}
    topology = Topology(world_size=ranks, local_world_size=ranks, compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, 8, constraints=whole)
    return planner.collective_plan(model, SHARDERS, dist.group.WORLD)


def sharded(model):
    return DistributedModelParallel(model, device=CPU, plan=plan_for(model), sharders=SHARDERS)


def batch(step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    ids = torch.randint(50, (16,), generator=generator)
    return KeyedJaggedTensor(["a", "b"], ids, lengths=torch.ones(16, dtype=torch.int32))


def train(model, steps, batch_at=batch, after_step=lambda step: None):
    optimizer = torch.optim.SGD(model.module.top.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch_at(step)).backward()
        optimizer.step()
        after_step(step)


def words(*command):
    return " ".join(cli(*command).split())


@pytest.fixture
def with_other_tables():
    def job():
        model = Model()
        model.history = EmbeddingCollection(
            [EmbeddingConfig(1024, 8, "t_past", feature_names=["a"])]
        )
        model.places = model.again = nn.Embedding(32, 4)
        sharded(model)

    return run_ranks(job, 2)


def test_tables_that_no_sharder_covers_are_listed_as_whole_on_every_rank(with_other_tables):
    run = with_other_tables
    plan = cli_json("plan", run.path)
    tables = {table["name"]: table for table in plan["tables"]}
    assert sorted(tables) == ["places", "t_a", "t_b", "t_past"]
    held = [(shard["rank"], shard["allocated_bytes"]) for shard in tables["t_past"]["shards"]]
    assert held == [(0, 1024 * 8 * 4), (1, 1024 * 8 * 4)]
    assert plan["ranks"][0]["allocated_bytes"] == (50 * 16 + 1024 * 8 + 32 * 4) * 4
    assert "4 tables: 2 table_wise, 2 unsharded" in words("show", run.path)
    assert "t_past and places are whole on every rank" in words("plan", run.path)
    assert "no sharder or plan covers" in words("plan", run.path, "--why", "t_past")
    cli("report", run.path, "--output", "report.html")
    with open("report.html") as page:
        assert "t_past" in page.read()


@needs("torchrec", "1.7", "the proposers' results")
def test_plan_says_which_proposer_won():
    text = words("plan", run_ranks(lambda: plan_for(Model(), 1) and None, 1).path)
    assert "GridSearchProposer: 1 of 1 proposal fit" in text and text.count("which won") == 1


@pytest.mark.parametrize(("bad_step", "is_cached"), [(3, False), (11, False), (11, True)])
def test_lengths_beyond_the_ids_are_blamed_on_their_rank(bad_step, is_cached):
    """Step 3 is sampled, and step 11 is not."""

    def batch_at(step):
        features = batch(step).sync() if is_cached else batch(step)
        if (dist.get_rank(), step) == (1, bad_step):
            features.lengths()[-3:] += 1
        return features

    run = run_ranks(lambda: train(sharded(Model()), 13, batch_at), 2, check=False)
    first = run.findings[0]
    assert (first.code, first.ranks, first.step) == ("id_out_of_range", [1], bad_step)
    assert "claim 19 ids, 3 more than the batch has" in first.summary
    assert not [finding for finding in alarms(run) if 0 in finding.ranks]


def test_lengths_that_are_filled_in_place_are_healthy():
    def batch_at(step):
        features = batch(step)
        features.lengths().fill_(1)
        return features

    assert not alarms(run_ranks(lambda: train(sharded(Model()), 12, batch_at), 2))


def replicated(steps, every=None, **options):
    """Two replicas of one rank each."""

    collection = collection_on_cpu()

    def job():
        model_parallel._remote_device = lambda name: _remote_device(name.split("/")[0] + "/cpu")
        model, gpu = Model(), types.SimpleNamespace(type="cuda")
        model = collection(model, gpu, plan_for(model, 1), 2, 1, dist.group.WORLD, **options)
        train(
            model, steps, after_step=lambda step: every and (step + 1) % every == 0 and model.sync()
        )

    return run_ranks(job, 2)


IN_TWO_DIMENSIONS = needs("torchrec", "1.8", "training a DMPCollection on CPU")


@IN_TWO_DIMENSIONS
def test_tables_between_two_syncs_are_healthy_and_plan_shows_the_cost():
    run = replicated(45, every=3)
    assert not alarms(run)
    found = cli_json("plan", run.path)["replication"]
    assert (found["groups"], found["syncs"], found["batches_per_sync"]) == ([[0], [1]], 15, 3)
    assert found["sync_bytes"] == 2 * 50 * 16 * 4 and found["sync_ms"] > 0
    assert "15 calls, once in 3 batches" in words("plan", run.path)
    assert "0 tables moved" in words("replan", run.path, "--observed")


@IN_TWO_DIMENSIONS
def test_tables_that_are_never_synced_drift():
    [finding] = alarms(replicated(35))
    assert (finding.code, finding.ranks, finding.tables) == (
        "replica_drift",
        [0, 1],
        ["t_a", "t_b"],
    )


@IN_TWO_DIMENSIONS
def test_an_all_reduce_that_averages_nothing_is_a_drift():
    [finding] = alarms(replicated(4, every=1, custom_all_reduce=lambda tensors: None))
    assert finding.code == "replica_drift" and "still differ after `sync()`" in finding.summary


def test_variable_batches_give_the_ids_of_a_bag_and_the_number_of_bags():
    """Feature a has 4 distinct bags of 10 ids for its 8 samples, and b has a bag of 1 for each."""

    def batch_at(step):
        lengths = torch.tensor([10] * 4 + [1] * 8, dtype=torch.int32)
        inverse = (["a", "b"], torch.stack([torch.arange(8) % 4, torch.arange(8)]))
        bags = {"stride_per_key_per_rank": [[4], [8]], "inverse_indices": inverse}
        return KeyedJaggedTensor(["a", "b"], torch.randint(50, (48,)), lengths=lengths, **bags)

    run = run_ranks(lambda: train(sharded(Model()), 3, batch_at), 2)
    a, b = sorted(run.plans[0].tables, key=lambda table: table.name)
    assert (a.ids_per_sample, a.batch_sizes, a.lookups) == ({"a": 10}, {"a": 4}, 2 * 40)
    assert (b.ids_per_sample, b.batch_sizes) == ({"b": 1}, None)
    cli("replan", run.path, "--observed", "--save", "better.json")
    saved = json.loads(Path("better.json").read_text())["tables"]["t_a"]
    assert (saved["pooling_factors"], saved["batch_sizes"]) == ([10], [4])
