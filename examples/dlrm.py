"""TorchRec's DLRM on synthetic data, with MLPerf DLRMv2's tables scaled down.

    DISTLOG=1 torchrun --standalone --nproc-per-node 2 examples/dlrm.py

Row counts and ids per sample are MLPerf's (Criteo 1 TB, multi-hot), as listed in the torchrec_dlrm
README of facebookresearch/dlrm.
"""

import argparse
import runpy

import ranks
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

# fmt: off
ROWS = [40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
        2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36]
IDS_PER_SAMPLE = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
# fmt: on
FEATURES = [f"cat_{index}" for index in range(len(ROWS))]
DENSE_FEATURES, DIM = 13, 32


def batches(rows, steps, size):
    generator = torch.Generator().manual_seed(dist.get_rank())
    lengths = torch.tensor(IDS_PER_SAMPLE).repeat_interleave(size)
    for _ in range(steps):
        tables = zip(rows, IDS_PER_SAMPLE, strict=True)
        ids = [torch.randint(high, (size * each,), generator=generator) for high, each in tables]
        dense = torch.randn(size, DENSE_FEATURES, generator=generator)
        sparse = KeyedJaggedTensor(FEATURES, torch.cat(ids), lengths=lengths)
        yield Batch(dense, sparse, (dense[:, 0] > 0).float())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument(
        "--shrink", type=int, default=1000, help="divide large tables' rows by this"
    )
    parser.add_argument("--constraints", help="a Python file that defines `constraints`")
    args = parser.parse_args()

    device = ranks.start()
    torch.manual_seed(0)
    rows = [max(count // args.shrink, min(count, 1000)) for count in ROWS]
    tables = [
        EmbeddingBagConfig(name=name, num_embeddings=count, embedding_dim=DIM, feature_names=[name])
        for name, count in zip(FEATURES, rows, strict=True)
    ]
    sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(sparse, DENSE_FEATURES, [64, DIM], [64, 1], dense_device=device))
    _apply_optimizer_in_backward(RowWiseAdagrad, sparse.parameters(), {"lr": 0.05})

    sharders = [EmbeddingBagCollectionSharder()]
    planner = EmbeddingShardingPlanner(
        Topology(world_size=dist.get_world_size(), compute_device=device.type),
        batch_size=args.batch_size,
        constraints=args.constraints and runpy.run_path(args.constraints)["constraints"],
    )
    plan = planner.collective_plan(model, sharders)
    model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    pipeline = TrainPipelineSparseDist(model, torch.optim.Adam(dense, lr=0.003), device)

    data = batches(rows, args.steps, args.batch_size)
    for step in range(args.steps):
        loss, _, _ = pipeline.progress(data)
        if step % 10 == 0:
            print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
    # After the model is gone: torch can deadlock if DDP is the last to hold a gloo group.
    dist.destroy_process_group()
