"""FSDP2, torch.compile and DataLoader workers in one job, which prints all that could change."""

import argparse
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 0:
            say("a worker read the first sample")
        return torch.randn(8)  # from the worker's own generator


class Model(nn.Sequential):
    def forward(self, x):  # Dynamo does not start a graph in torch's own modules
        for layer in self:
            x = layer(x)
        return x


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")  # one write, as ranks share the stream


def fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="aot_eager")
    backend = parser.parse_args().backend
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def compiled(model):
        return torch.compile(model, backend=backend)

    for name, wrap, workers in (
        ("fsdp2", fsdp2, "spawn"),
        ("compiled-ddp", lambda model: compiled(DistributedDataParallel(model)), "fork"),
        ("ddp-of-compiled", lambda model: DistributedDataParallel(compiled(model)), "fork"),
    ):
        torch.manual_seed(0)
        model = wrap(Model(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        torch.manual_seed(1 + rank)
        # A spawned worker's exit is slow, and an epoch that waited for it could earn a warning.
        options = {"multiprocessing_context": workers, "persistent_workers": workers == "spawn"}
        batches = DataLoader(Noise(), 4, num_workers=1, **options)
        for step, batch in enumerate(batches):
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            say("loss", name, rank, step, loss.item().hex())
        breaks = sum(counters["graph_break"].values())
        say("graphs", name, rank, counters["stats"]["unique_graphs"], "breaks", breaks)


if __name__ == "__main__":
    main()
    # After the model is gone: torch can deadlock if DDP is the last to hold a gloo group.
    dist.destroy_process_group()
