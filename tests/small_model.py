"""A TorchRec model of four tables, and ways to shard and train it."""

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel, model_parallel
from torchrec.distributed import sharding_plan as by_hand
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingPlan

META, CPU = torch.device("meta"), torch.device("cpu")
FEATURES = {"a": ["a1", "a2"], "b": ["b"], "c": ["c"], "d": ["d"]}
KEYS, BATCH, ROWS, DIM = ["a1", "a2", "b", "c", "d"], 8, 1000, 16


class Model(torch.nn.Module):
    def __init__(self, sequence=False):
        super().__init__()
        config = EmbeddingConfig if sequence else EmbeddingBagConfig
        tables = [
            config(name=name, num_embeddings=ROWS, embedding_dim=DIM, feature_names=features)
            for name, features in FEATURES.items()
        ]
        self.sparse = (EmbeddingCollection if sequence else EmbeddingBagCollection)(
            tables=tables, device=META
        )
        self.sequence = sequence

    def forward(self, features):
        output = self.sparse(features)
        return (
            sum(output[key].values().sum() for key in KEYS)
            if self.sequence
            else output.values().sum()
        )


def train(model, plan, ids_per_sample=(1, 1, 1, 1, 1), highest=ROWS):
    model = DistributedModelParallel(model, device=CPU, plan=plan)
    lengths = torch.tensor(ids_per_sample).repeat_interleave(BATCH)
    random = torch.Generator().manual_seed(torch.distributed.get_rank())
    for _ in range(3):
        ids = torch.randint(highest, (int(lengths.sum()),), generator=random)
        model(KeyedJaggedTensor(KEYS, ids, lengths=lengths)).backward()
    return model


def placed(model, **choices):
    plan = by_hand.construct_module_sharding_plan(model.sparse, choices, device_type="cpu")
    return ShardingPlan({"sparse": plan})


def planned(model, world_size=2, **constraints):
    table_wise = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in FEATURES}
    planner = EmbeddingShardingPlanner(
        Topology(world_size=world_size, compute_device="cpu"),
        batch_size=BATCH,
        constraints=table_wise | constraints,
    )
    return planner.collective_plan(model)


def collection_on_cpu():
    """Returns a class. It is made late, since an old TorchRec has no DMPCollection."""

    class BackOnCpu(DistributedModelParallel):
        def __init__(self, module, env, device, *rest):
            super().__init__(module, env, CPU, *rest)

    class Collection(model_parallel.DMPCollection, BackOnCpu):
        """DMPCollection asserts a GPU in its first line, and needs none."""

        def _create_process_groups(self, *args, **kwargs):
            self._device = CPU
            return super()._create_process_groups(*args, **kwargs)

    return Collection
