"""Two jobs with unbalanced lookups, for advice.py. Each rank prints its median step."""

import dataclasses
import itertools
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, Pipelineable
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.optim import RowWiseAdagrad

CPU, STEPS = torch.device("cpu"), 60
# Each table has its rows, its width and its ids a sample.
SHAPES = {
    # Only a cut by columns helps.
    "one_hot_table": {
        "tables": [(300_000, 128, 150), (100_000, 64, 2), (100_000, 64, 2)],
        "samples": 512,
        "hidden": 64,
        "optimizer": torch.optim.SGD,
    },
    # The dense part is a good share of the step, and the widths differ.
    "twelve_tables": {
        "tables": [(50_000, dim, ids) for dim in (32, 64, 128) for ids in (60, 1, 30, 2)],
        "samples": 256,
        "hidden": 512,
        "optimizer": RowWiseAdagrad,
    },
}


@dataclasses.dataclass
class Batch(Pipelineable):
    ids: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Model(nn.Module):
    def __init__(self, tables, hidden):
        super().__init__()
        configs = [
            EmbeddingBagConfig(rows, dim, f"t_{number}", feature_names=[f"f_{number}"])
            for number, (rows, dim, _) in enumerate(tables)
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        width = sum(dim for _, dim, _ in tables)
        self.top = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, batch):
        loss = (self.top(self.tables(batch.ids).values()) - 1).square().mean()
        return loss, loss.detach()


def batch(tables, samples):
    values = torch.cat([torch.randint(rows, (samples * ids,)) for rows, _, ids in tables])
    lengths = torch.tensor([ids for *_, ids in tables], dtype=torch.int32)
    keys = [f"f_{number}" for number in range(len(tables))]
    return Batch(KeyedJaggedTensor(keys, values, lengths=lengths.repeat_interleave(samples)))


def train(tables, samples, hidden, optimizer):
    model = Model(tables, hidden)
    _apply_optimizer_in_backward(optimizer, model.tables.parameters(), {"lr": 0.001})
    topology = Topology(world_size=dist.get_world_size(), compute_device="cpu")
    plan = EmbeddingShardingPlanner(topology, samples).collective_plan(model)
    model = DistributedModelParallel(model, device=CPU, plan=plan)
    dense = torch.optim.SGD(model.module.top.parameters(), lr=1e-4)
    pipeline = TrainPipelineSparseDist(model, dense, CPU)
    batches = itertools.cycle([batch(tables, samples) for _ in range(4)])
    data, took = itertools.islice(batches, STEPS), []
    for _ in range(STEPS):
        began = time.perf_counter()
        pipeline.progress(data)
        took.append(time.perf_counter() - began)
    sys.stdout.write(f"median step {statistics.median(took) * 1000:.1f} ms\n")


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    train(**SHAPES[sys.argv[1]])
    dist.destroy_process_group()
