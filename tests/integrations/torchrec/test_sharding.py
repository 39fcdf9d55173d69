"""The plan that the ranks applied is recorded, whichever way they applied it."""

import types

import pytest
import torch
import torch.distributed as dist
from launching import alarms
from small_model import collection_on_cpu
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.shard import shard, shard_modules
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from versions import needs

import distlog
from distlog.testing import run_ranks

CPU = torch.device("cpu")


def model(collection=EmbeddingBagCollection, config=EmbeddingBagConfig):
    tables = [
        config(name=name, num_embeddings=rows, embedding_dim=16, feature_names=[f"f_{name}"])
        for name, rows in (("a", 100), ("b", 60))
    ]
    sparse = collection(tables, device=torch.device("meta"))
    return nn.ModuleDict({"sparse": sparse, "head": nn.Linear(2, 1)})


def by_hand(module, a, b):
    choices = {"a": a, "b": b}
    plan = construct_module_sharding_plan(module.sparse, choices, None, 2, 2, device_type="cpu")
    return ShardingPlan({"sparse": plan})


def crossed(module):
    return by_hand(module, table_wise(rank=1), table_wise(rank=0))


def holders(plan):
    return {table.name: [piece.rank for piece in table.shards] for table in plan.tables}


class Relaying(EmbeddingBagCollectionSharder):
    def shard(self, *args, **kwargs):
        return super().shard(*args, **kwargs)


@pytest.mark.parametrize(
    ("route", "apply"),
    [
        ("DistributedModelParallel", lambda m: DistributedModelParallel(m, plan=crossed(m))),
        (
            "DistributedModelParallel",
            lambda m: DistributedModelParallel(m, plan=crossed(m), sharders=[Relaying()]),
        ),
        ("shard_modules", lambda m: shard_modules(m, device=CPU, plan=crossed(m))),
        ("shard", lambda m: shard(m.sparse, crossed(m).plan["sparse"], device=CPU)),
    ],
)
def test_each_route_records_the_plan_once_for_all_ranks(route, apply):
    run = run_ranks(lambda: apply(model()), 2)
    [plan] = run.plans
    assert (plan.applied_by, holders(plan)) == (route, {"a": [1], "b": [0]})
    assert [event.ranks for event in run.events("torchrec.sharding")] == [[0, 1]]
    assert [(t.rows, t.dim, t.features) for t in plan.tables] == [
        (100, 16, ["f_a"]),
        (60, 16, ["f_b"]),
    ]


@pytest.mark.parametrize(
    "kind",
    [(EmbeddingBagCollection, EmbeddingBagConfig), (EmbeddingCollection, EmbeddingConfig)],
)
def test_a_model_that_plans_by_itself_has_that_plan_with_estimates(kind):
    def job():
        applied = DistributedModelParallel(model(*kind)).plan.plan["sparse"]
        distlog.event("truth", **{name: choice.ranks for name, choice in applied.items()})

    run = run_ranks(job, 2)
    [plan], [truth] = run.plans, run.events("truth")
    assert holders(plan) == truth.data
    assert all(piece.estimated_bytes for table in plan.tables for piece in table.shards)
    [event] = run.events("torchrec.sharding")
    assert event.data["tables"][0]["module_type"] == kind[0].__name__


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (row_wise(), [(0, [0, 0], [50, 16]), (1, [50, 0], [50, 16])]),
        (column_wise(ranks=[1, 0]), [(1, [0, 0], [100, 8]), (0, [0, 8], [100, 8])]),
        (data_parallel(), [(0, [0, 0], [100, 16]), (1, [0, 0], [100, 16])]),
    ],
)
def test_a_hand_built_plan_has_its_shards_and_no_estimates(choice, expected):
    def job():
        module = model()
        DistributedModelParallel(module, plan=by_hand(module, choice, table_wise(rank=0)))

    [plan] = run_ranks(job, 2).plans
    shards = plan.tables[0].shards
    assert [(piece.rank, piece.offsets, piece.sizes) for piece in shards] == expected
    assert (plan.partitioner, shards[0].estimated_bytes) == (None, None)


def test_a_reshard_is_a_second_plan():
    dynamic = pytest.importorskip("torchrec.distributed.sharding.dynamic_sharding")

    def job():
        module = model()
        before = crossed(module)
        after = by_hand(module, table_wise(rank=0), table_wise(rank=1))
        delta = dynamic.output_sharding_plans_delta(before.plan, after.plan)
        DistributedModelParallel(module, plan=before).reshard(delta, "sparse")

    first, second = run_ranks(job, 2).plans
    assert holders(first) == {"a": [1], "b": [0]}
    assert (second.applied_by, holders(second)) == ("reshard", {"a": [0], "b": [1]})


def test_a_subgroup_s_plan_is_given_in_global_ranks():
    def job(rank):
        # ShardingEnv makes a group of its own, so every rank has to build one.
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        env, module = ShardingEnv.from_process_group(group), model()
        if rank in (0, 2):
            DistributedModelParallel(module, env, plan=by_hand(module, *[data_parallel()] * 2))
        dist.barrier()

    run = run_ranks(job, 4)
    assert holders(run.plans[0]) == {"a": [0, 2], "b": [0, 2]}
    assert not alarms(run)


@needs("torchrec", "1.3", "DMPCollection on CPU")
def test_dmp_collection_s_replica_groups_make_one_plan():
    collection = collection_on_cpu()

    def job():
        module, gpu = model(), types.SimpleNamespace(type="cuda")
        collection(module, gpu, crossed(module), 4, 2, dist.group.WORLD)

    run = run_ranks(job, 4)
    [plan] = run.plans
    assert {name: sorted(ranks) for name, ranks in holders(plan).items()} == {
        "a": [2, 3],
        "b": [0, 1],
    }
    assert not alarms(run)
