"""Plan MLPerf DLRMv2's embedding tables for GPUs, on a machine that has none.

    python mlperf_plan.py [--world-size 8] [--hbm-gib 80] [--true-pooling] [--grow cat_0]

Row counts and ids per sample are MLPerf's (Criteo 1 TB, multi-hot), as given in the
torchrec_dlrm README of facebookresearch/dlrm: 26 tables, 204 million rows, 97.4 GiB in fp32.
"""

import argparse

import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.partitioners import MemoryBalancedPartitioner
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation

# fmt: off
ROWS = [40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10,
        2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36]
IDS_PER_SAMPLE = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
# fmt: on

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--world-size", type=int, default=8)
parser.add_argument("--hbm-gib", type=int, default=80)
parser.add_argument(
    "--true-pooling", action="store_true", help="tell the planner the real ids per sample"
)
parser.add_argument("--grow", help="give this table ten times the rows")
parser.add_argument("--balanced", action="store_true", help="use MemoryBalancedPartitioner")
args = parser.parse_args()

names = [f"cat_{i}" for i in range(len(ROWS))]
tables = [
    EmbeddingBagConfig(
        name=name,
        embedding_dim=128,
        num_embeddings=rows * (10 if name == args.grow else 1),
        feature_names=[name],
    )
    for name, rows in zip(names, ROWS, strict=False)
]
model = torch.nn.ModuleDict({"sparse": EmbeddingBagCollection(tables, device=torch.device("meta"))})
_apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.005})
pooling = {
    name: ParameterConstraints(pooling_factors=[float(ids)])
    for name, ids in zip(names, IDS_PER_SAMPLE, strict=False)
}
planner = EmbeddingShardingPlanner(
    topology=Topology(
        world_size=args.world_size,
        local_world_size=min(args.world_size, 8),
        compute_device="cuda",
        hbm_cap=args.hbm_gib << 30,
    ),
    batch_size=8192,
    constraints=pooling if args.true_pooling else None,
    storage_reservation=HeuristicalStorageReservation(percentage=0.05),
    partitioner=MemoryBalancedPartitioner(max_search_count=4, tolerance=0.05)
    if args.balanced
    else None,
)
plan = planner.plan(model, [EmbeddingBagCollectionSharder()])
for name, placement in plan.plan["sparse"].items():
    print(name, placement.sharding_type, placement.compute_kernel, placement.ranks)
