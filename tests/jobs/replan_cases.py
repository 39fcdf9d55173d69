"""TorchRec jobs for which advice can do harm, or be ignored. None knows of distlog.

torchrun --standalone --nproc-per-node 2 replan_cases.py CASE [ARGUMENT]
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

BATCH = 16
TABLES = {"hot": (20_000, 100), "mid": (20_000, 3), "cold": (20_000, 1), "tiny": (3, 1)}


class Model(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        tables = [EmbeddingBagConfig(n, dim, f, feature_names=[f]) for f, (n, _) in TABLES.items()]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))

    def forward(self, ids):
        return self.bags(ids).values().square().mean()


def build(optimizer=torch.optim.SGD, enumerator=EmbeddingEnumerator, dim=32):
    model, sharders = Model(dim), [EmbeddingBagCollectionSharder()]
    apply_optimizer_in_backward(optimizer, model.parameters(), {"lr": 0.01})
    topology = Topology(world_size=dist.get_world_size(), compute_device="cpu")
    options = enumerator(topology, BATCH)
    planner = EmbeddingShardingPlanner(topology, BATCH, options, proposer=GreedyProposer())
    plan = planner.collective_plan(model, sharders)
    return DistributedModelParallel(model, device=torch.device("cpu"), sharders=sharders, plan=plan)


def train(model):
    lengths = torch.tensor([bag for _, bag in TABLES.values()]).repeat_interleave(BATCH)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        ids = [torch.randint(rows, (BATCH * bag,)) for rows, bag in TABLES.values()]
        model(KeyedJaggedTensor(list(TABLES), torch.cat(ids), lengths=lengths)).backward()


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def plain(dim="32"):
    train(build(dim=int(dim)))


def resumed(optimizer="row_wise"):
    model = build({"row_wise": RowWiseAdagrad, "adagrad": torch.optim.Adagrad}[optimizer])
    if os.path.exists("tables"):
        dcp.load(state_of(model), checkpoint_id="tables")
    train(model)
    dcp.save(state_of(model), checkpoint_id="tables")


def resumed_per_rank():
    model, path = build(), f"model-{dist.get_rank()}.pt"
    if os.path.exists(path):
        model.load_state_dict(torch.load(path, weights_only=False))
    train(model)
    torch.save(model.state_dict(), path)


def saves_no_tables():
    train(build(RowWiseAdagrad))
    torch.save(torch.nn.Linear(2, 2).state_dict(), f"model-{dist.get_rank()}.pt")


def own_enumerator():
    class WholeTables(EmbeddingEnumerator):
        def _filter_sharding_types(self, *args, **kwargs):
            return ["table_wise"]

    train(build(enumerator=WholeTables))


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
