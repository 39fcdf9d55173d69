"""An ordinary TorchRec job with in-training embedding pruning (ITEP), on gloo/CPU.

    torchrun --standalone --nproc-per-node 2 pruned_model.py [--sharding TYPE|mixed]

The hot ids drift as training goes on, so rows keep being evicted.
"""

import argparse
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, Pipelineable
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.itep_embeddingbag import ITEPEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from distlog.testing import install_itep_cpu_ops

DIM = 16
# feature: (physical rows, logical ids). "country" is not pruned.
SIZES = {"user_id": (200, 2000), "item_id": (400, 8000), "country": (100, 100)}


@dataclass
class SparseBatch(Pipelineable):
    sparse: KeyedJaggedTensor
    label: torch.Tensor

    def to(self, device, non_blocking=False):
        return SparseBatch(
            self.sparse.to(device, non_blocking=non_blocking),
            self.label.to(device, non_blocking=non_blocking),
        )

    def record_stream(self, stream):
        self.sparse.record_stream(stream)
        self.label.record_stream(stream)


def batches(steps, size, seed):
    gen = torch.Generator().manual_seed(seed)
    for step in range(steps):
        ids = []
        for _, logical in SIZES.values():
            popularity = (torch.rand(size, generator=gen) ** 6 * logical).long()
            ids.append((popularity * 37 + step // 20 * 11) % logical)
        sparse = KeyedJaggedTensor(
            keys=list(SIZES),
            values=torch.cat(ids),
            lengths=torch.ones(len(SIZES) * size, dtype=torch.int64),
        )
        yield SparseBatch(sparse, (ids[2] % 2).float())


class PrunedModel(nn.Module):
    def __init__(self, interval):
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=f"t_{f}", num_embeddings=rows, embedding_dim=DIM, feature_names=[f]
            )
            for f, (rows, _) in SIZES.items()
        ]
        self.sparse = ITEPEmbeddingBagCollection(
            EmbeddingBagCollection(tables, device=torch.device("meta")),
            GenericITEPModule(
                {f"t_{f}": ids for f, (rows, ids) in SIZES.items() if ids > rows},
                pruning_interval=interval,
            ),
        )
        self.head = nn.Linear(DIM * len(SIZES), 1)

    def forward(self, batch):
        logits = self.head(self.sparse(batch.sparse).values()).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.label)
        return loss, loss.detach()


def build(sharding, interval=20, batch_size=128):
    torch.manual_seed(0)
    model = PrunedModel(interval)
    _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.1})
    sharder = ITEPEmbeddingBagCollectionSharder()
    if sharding == "mixed":  # by hand; the last rank's table-wise group holds no pruned table
        choices = {
            "t_user_id": table_wise(rank=0),
            "t_item_id": row_wise(),
            "t_country": table_wise(rank=dist.get_world_size() - 1),
        }
        plan = ShardingPlan(
            {
                "sparse": construct_module_sharding_plan(
                    model.sparse, choices, sharder=sharder, device_type="cpu"
                )
            }
        )
    else:
        planner = EmbeddingShardingPlanner(
            topology=Topology(world_size=dist.get_world_size(), compute_device="cpu"),
            batch_size=batch_size,
            constraints={
                f"t_{f}": ParameterConstraints(sharding_types=[sharding], min_partition=8)
                for f in SIZES
            },
        )
        plan = planner.collective_plan(model, [sharder], dist.group.WORLD)
    model = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=plan, sharders=[sharder]
    )
    return model, torch.optim.Adam(
        [p for _, p in in_backward_optimizer_filter(model.named_parameters())], lr=0.02
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--interval", type=int, default=20)
    parser.add_argument("--sharding", default="mixed")
    args = parser.parse_args()

    install_itep_cpu_ops()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    rank = dist.get_rank()
    model, optimizer = build(args.sharding, args.interval)
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    data = batches(args.steps, 128, seed=rank)
    losses = [pipeline.progress(data).item() for _ in range(args.steps)]
    print(f"rank {rank}: {len(losses)} steps, loss {losses[0]:.4f} -> {losses[-1]:.4f}", flush=True)


if __name__ == "__main__":
    main()
    # After the model is gone: torch can deadlock if DDP is the last to hold a gloo group.
    dist.destroy_process_group()
