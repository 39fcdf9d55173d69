"""A small, ordinary TorchRec job: planner, DistributedModelParallel and a train pipeline.

    torchrun --standalone --nproc-per-node 2 click_model.py [--steps 20] [--pipeline NAME]

Two EmbeddingBagCollections (user side, item side) are regrouped with KTRegroupAsDict and
fed to a DLRM-style dot interaction. Data is synthetic and learnable. Runs on gloo/CPU.
"""

import argparse
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, Pipelineable
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

DIM = 16
NUM_DENSE = 8
USER_ROWS = {"user_id": 20_000, "country": 200}
ITEM_ROWS = {"item_id": 50_000, "category": 500}
ROWS = {**USER_ROWS, **ITEM_ROWS}


@dataclass
class ClickBatch(Pipelineable):
    dense: torch.Tensor
    sparse: KeyedJaggedTensor
    label: torch.Tensor

    def to(self, device, non_blocking=False):
        return ClickBatch(
            *(
                x.to(device, non_blocking=non_blocking)
                for x in (self.dense, self.sparse, self.label)
            )
        )

    def record_stream(self, stream):
        for x in (self.dense, self.sparse, self.label):
            x.record_stream(stream)


def batches(steps, size, seed, rows=ROWS):
    """Skewed ids, 1-3 per bag; the label depends on the first dense column."""
    gen = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        lengths = torch.randint(1, 4, (len(rows), size), generator=gen)
        ids = [
            (torch.rand(int(n.sum()), generator=gen) ** 4 * r).long()
            for n, r in zip(lengths, rows.values(), strict=False)
        ]
        dense = torch.randn(size, NUM_DENSE, generator=gen)
        sparse = KeyedJaggedTensor(
            keys=list(rows), values=torch.cat(ids), lengths=lengths.flatten()
        )
        yield ClickBatch(dense, sparse, (dense[:, 0] > 0).float())


def bags(rows):
    tables = [
        EmbeddingBagConfig(name=f"t_{f}", num_embeddings=n, embedding_dim=DIM, feature_names=[f])
        for f, n in rows.items()
    ]
    return EmbeddingBagCollection(tables, device=torch.device("meta"))


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = bags(USER_ROWS)
        self.item = bags(ITEM_ROWS)
        self.regroup = KTRegroupAsDict(
            [["user_id", "item_id"], ["country", "category"]], ["ids", "context"]
        )
        self.bottom = nn.Sequential(nn.Linear(NUM_DENSE, DIM), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear(DIM + (len(ROWS) + 1) ** 2, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, batch):
        groups = self.regroup([self.user(batch.sparse), self.item(batch.sparse)])
        dense = self.bottom(batch.dense)
        vectors = torch.cat([dense, groups["ids"], groups["context"]], 1).view(
            -1, len(ROWS) + 1, DIM
        )
        dots = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        logits = self.top(torch.cat([dense, dots], 1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.label)
        return loss, (loss.detach(), logits.detach())


def build(device, batch_size=64, sharding=None):
    torch.manual_seed(0)
    model = ClickModel()
    for ebc in (model.user, model.item):
        _apply_optimizer_in_backward(RowWiseAdagrad, ebc.parameters(), {"lr": 0.05})
    sharders = [EmbeddingBagCollectionSharder()]
    constraints = (
        {f"t_{f}": ParameterConstraints(sharding_types=[sharding], min_partition=8) for f in ROWS}
        if sharding
        else None
    )
    planner = EmbeddingShardingPlanner(
        topology=Topology(world_size=dist.get_world_size(), compute_device=device.type),
        batch_size=batch_size,
        constraints=constraints,
    )
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda p: torch.optim.Adam(p, lr=0.01),
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--pipeline", default="TrainPipelineSparseDist")
    parser.add_argument("--sharding", help="force one sharding type, e.g. table_wise")
    args = parser.parse_args()

    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    model, optimizer = build(device, args.batch_size, args.sharding)
    pipeline = getattr(train_pipelines, args.pipeline)(model, optimizer, device)
    data = batches(args.steps, args.batch_size, seed=rank)
    losses = []
    while True:
        try:
            loss, _ = pipeline.progress(data)
        except StopIteration:
            break
        losses.append(loss.item())
    print(f"rank {rank}: {len(losses)} steps, loss {losses[0]:.4f} -> {losses[-1]:.4f}", flush=True)


if __name__ == "__main__":
    main()
    # After the model is gone: torch can deadlock if DDP is the last to hold a gloo group.
    dist.destroy_process_group()
