"""TorchRec jobs whose plans or tables can be bettered. None knows of distlog.

torchrun --standalone --nproc-per-node 2 table_cases.py CASE
"""

import datetime
import os
import statistics
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

CPU, META = torch.device("cpu"), torch.device("meta")
RANK = int(os.environ["RANK"])
RANDOM = np.random.default_rng(RANK)


class Model(nn.Module):
    """A bag for each letter of `bags`, and a sequence table for each of `sequences`."""

    def __init__(self, bags, sequences="", rows=10_000, dim=16, device=META):
        super().__init__()

        def tables(config, features):
            return [config(rows, dim, f"t_{f}", feature_names=[f]) for f in features]

        self.bags = EmbeddingBagCollection(tables(EmbeddingBagConfig, bags), device=device)
        self.sequences = None
        if sequences:
            self.sequences = EmbeddingCollection(tables(EmbeddingConfig, sequences), device=device)
        self.top = nn.Linear(dim * len(bags), 1)

    def forward(self, features):
        loss = (self.top(self.bags(features).values()) - 1).square().mean()
        if self.sequences is not None:
            loss += sum(own.values().square().mean() for own in self.sequences(features).values())
        return loss


def uniform(count):
    return RANDOM.integers(10_000, size=count)


def batch(size=32, ids=uniform, dtype=torch.int32, **ids_per_sample):
    lengths = torch.tensor(list(ids_per_sample.values()), dtype=dtype).repeat_interleave(size)
    values = torch.from_numpy(ids(int(lengths.sum())))
    return KeyedJaggedTensor(list(ids_per_sample), values, lengths=lengths)


def shard(model, size=32, lr=0.001, **constraints):
    names = [table.name for table in model.bags.embedding_bag_configs()]
    whole = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in names}
    sharders = [EmbeddingBagCollectionSharder({"learning_rate": lr}), EmbeddingCollectionSharder()]
    topology = Topology(world_size=dist.get_world_size(), compute_device="cpu")
    planner = EmbeddingShardingPlanner(topology, batch_size=size, constraints=whole | constraints)
    plan = planner.collective_plan(model, sharders)
    return DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)


def train(model, batch_at, steps=20, optimizer=None):
    optimizer, took = optimizer or torch.optim.SGD(model.module.top.parameters(), lr=1e-4), []
    for step in range(steps):
        features, began = batch_at(step), time.perf_counter()
        optimizer.zero_grad()
        loss = model(features)
        loss.backward()
        optimizer.step()
        took.append(time.perf_counter() - began)
    sys.stdout.write(f"loss {loss.item():.9g}, median step {statistics.median(took) * 1000} ms\n")


def healthy():
    train(shard(Model("ab")), lambda step: batch(a=1, b=1))


def lengths_dtype():
    """On three ranks. The last one's lengths are int64 in one batch."""

    def batch_at(step):
        return batch(a=1, b=1, dtype=torch.int64 if (RANK, step) == (2, 5) else torch.int32)

    train(shard(Model("ab")), batch_at)


def not_on_meta():
    train(shard(Model("ab", rows=4_300_000, device=CPU)), lambda step: batch(a=1, b=1), steps=2)


def small_and_not_on_meta():
    train(shard(Model("ab", device=CPU)), lambda step: batch(a=1, b=1), steps=2)


def adam_misses_the_tables():
    model = shard(Model("ab"))
    train(model, lambda step: batch(a=1, b=1), optimizer=torch.optim.Adam(model.parameters()))


def sgd_is_given_the_tables():
    """To no harm: the kernel's own optimizer is the same."""
    model = shard(Model("ab"))
    train(model, lambda step: batch(a=1, b=1), 20, torch.optim.SGD(model.parameters(), lr=0.001))


def frozen_tables():
    train(shard(Model("ab"), lr=0.0), lambda step: batch(a=1, b=1), steps=80)


def empty_feature():
    train(shard(Model("ab")), lambda step: batch(a=1, b=0), steps=80)


def rare_feature():
    train(shard(Model("ab")), lambda step: batch(a=1, b=int((RANK, step) == (1, 45))), steps=80)


def drifting_input():
    """a and c get 50 ids a sample, 48.4 over the run, though only 1 in the first 20 steps."""

    def batch_at(step):
        return batch(a=1 if step < 20 else 50, b=1, c=1 if step < 20 else 50, d=1)

    train(shard(Model("abcd")), batch_at, steps=600)


def skewed_rows(share=0.1):
    def ids(count):
        return RANDOM.integers(5000, size=count) + 5000 * (RANDOM.random(count) < share)

    model = shard(Model("ab", "s"), t_s=ParameterConstraints(sharding_types=["row_wise"]))
    train(model, lambda step: batch(ids=ids, a=1, b=1, s=60))


def even_rows():
    skewed_rows(share=0.5)


def narrow_table():
    """t_a needs splitting, and at 16 columns that takes `min_partition` too."""
    either = ["table_wise", "column_wise"]
    rules = {
        name: ParameterConstraints(sharding_types=either, pooling_factors=[ids])
        for name, ids in (("t_a", 40.0), ("t_b", 5.0))
    }
    train(shard(Model("ab"), **rules), lambda step: batch(a=40, b=5))


def default_planner():
    """DistributedModelParallel plans by itself, and replicates what it takes for light tables."""
    model = Model("ab", rows=200_000)
    tiny = [EmbeddingBagConfig(10, 16, f"t_{f}", feature_names=[f]) for f in "c"]
    model.bags = EmbeddingBagCollection([*model.bags.embedding_bag_configs(), *tiny], device=META)
    model.top = nn.Linear(48, 1)
    model = DistributedModelParallel(model, device=CPU)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # the fused tables' own default
    train(model, lambda step: batch(32, lambda n: uniform(n) % 10, a=60, b=1, c=1), 20, optimizer)


def one_full_shard(id_range=2**63 - 1, distinct=10**6):
    """The raw ids all land in the first rank's block of the range."""
    tables = [EmbeddingBagConfig(1000, 16, "t_a", feature_names=["a"])]
    policy = mc_modules.LFU_EvictionPolicy()
    zch = mc_modules.MCHManagedCollisionModule(1000, CPU, policy, 10, input_hash_size=id_range)
    remap = mc_modules.ManagedCollisionCollection({"t_a": zch}, tables)
    bags = EmbeddingBagCollection(tables, device=META)
    model = nn.ModuleDict({"zch": ManagedCollisionEmbeddingBagCollection(bags, remap)})
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    rows = {"t_a": row_wise(compute_kernel="fused")}
    plan = construct_module_sharding_plan(model["zch"], rows, sharder=sharder, device_type="cpu")
    plan = ShardingPlan({"zch": plan})
    model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=[sharder]).module
    for _ in range(100):
        features = batch(64, lambda n: RANDOM.zipf(1.1, n) % distinct * 7919 + 10**9, a=4)
        model["zch"](features)[0].values().sum().backward()


def roomy_shards():
    one_full_shard(id_range=2 * (10**9 + 400 * 7919), distinct=800)


def wrong_sizes():
    """Two tables of a million rows. t_a gets 50 distinct ids, and t_b a Zipf law's."""

    def both(count):
        zipf = RANDOM.zipf(1.1, count // 2) % 10**6 * 7919 % 10**6
        return np.concatenate([RANDOM.integers(50, size=count // 2), zipf])

    train(shard(Model("ab", rows=10**6), 256), lambda step: batch(256, both, a=4, b=4), steps=100)


def heavy_lookups():
    """Lookups are most of the step, and one rank serves nearly all of them."""
    features = batch(512, lambda n: RANDOM.integers(200_000, size=n), a=100, b=1, c=100, d=1)
    train(shard(Model("abcd", rows=200_000, dim=128), 512), lambda step: features, steps=60)


if __name__ == "__main__":
    torch.manual_seed(0)
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
