"""In-training embedding pruning (ITEP). The popular ids drift, so rows keep being evicted.

DISTLOG=1 torchrun --standalone --nproc-per-node 2 examples/itep.py --cpu-stand-ins
"""

import argparse

import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.itep_embeddingbag import ITEPEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

DIM, BATCH_SIZE = 16, 256
ROWS = {"user": 2_000, "item": 4_000, "country": 100}
IDS = {"user": 8_000, "item": 16_000, "country": 100}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=name, num_embeddings=rows, embedding_dim=DIM, feature_names=[name]
            )
            for name, rows in ROWS.items()
        ]
        pruned = {name: ids for name, ids in IDS.items() if ids > ROWS[name]}
        self.sparse = ITEPEmbeddingBagCollection(
            EmbeddingBagCollection(tables, device=torch.device("meta")),
            GenericITEPModule(pruned, pruning_interval=20),
        )
        self.head = nn.Linear(DIM * len(ROWS), 1)

    def forward(self, batch):
        logits = self.head(self.sparse(batch.sparse_features).values()).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def batches(steps):
    generator = torch.Generator().manual_seed(dist.get_rank())
    lengths = torch.ones(len(IDS) * BATCH_SIZE, dtype=torch.int64)
    for step in range(steps):
        popularity = torch.rand(len(IDS), BATCH_SIZE, generator=generator) ** 12
        ids = [
            ((share * count).long() * 37 + step // 20 * 11) % count
            for share, count in zip(popularity, IDS.values(), strict=True)
        ]
        sparse = KeyedJaggedTensor(list(IDS), torch.cat(ids), lengths=lengths)
        yield Batch(torch.empty(0), sparse, (ids[-1] % 2).float())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--cpu-stand-ins", action="store_true", help="on CPU, stand in for ITEP's CUDA operators"
    )
    args = parser.parse_args()

    device = ranks.start()
    if device.type == "cpu":
        if not args.cpu_stand_ins:
            parser.error("FBGEMM has ITEP's operators only for CUDA; pass --cpu-stand-ins")
        from distlog.testing import install_itep_cpu_ops

        install_itep_cpu_ops()

    torch.manual_seed(0)
    model = Model()
    _apply_optimizer_in_backward(RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.1})
    sharders = [ITEPEmbeddingBagCollectionSharder()]
    planner = EmbeddingShardingPlanner(
        Topology(world_size=dist.get_world_size(), compute_device=device.type),
        batch_size=BATCH_SIZE,
        constraints={name: ParameterConstraints(sharding_types=["table_wise"]) for name in ROWS},
    )
    plan = planner.collective_plan(model, sharders)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    pipeline = TrainPipelineSparseDist(model, torch.optim.Adam(dense, lr=0.02), device)

    data = batches(args.steps)
    for step in range(args.steps):
        loss = pipeline.progress(data)
        if step % 20 == 0:
            print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
    # After the model is gone: torch can deadlock if DDP is the last to hold a gloo group.
    dist.destroy_process_group()
