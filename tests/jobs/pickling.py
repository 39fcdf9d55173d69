"""Copies and pickles a script's own classes after training. It knows nothing of distlog.

    torchrun --standalone --nproc-per-node 1 pickling.py PICKLER

PICKLER is cloudpickle or dill, which store a script's classes with all their attributes.
"""

import abc
import copy
import importlib
import io
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Wrapped(nn.parallel.DistributedDataParallel):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)


class Doubling(Block):
    def __call__(self, x, factor=2):
        return super().__call__(x) * factor


class Scaler(torch.amp.GradScaler):
    def scale(self, outputs):
        return super().scale(outputs)


class Unfinished(torch.amp.GradScaler, abc.ABC):
    @abc.abstractmethod
    def update(self): ...


def main(pickler):
    torch.manual_seed(0)
    model, scaler = Wrapped(nn.Sequential(Block(), Doubling())), Scaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.ones(6, 2), 2)
    for batch in loader:
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    saved = io.BytesIO()
    torch.save(model, saved, pickle_module=pickler)
    Path("whole.pt").write_bytes(saved.getvalue())
    twin = copy.deepcopy(model.module)
    Path("methods.pickle").write_bytes(pickler.dumps([twin[0].__call__, twin[1].__call__]))
    things = (twin, scaler, loader, torch.load, Wrapped)
    Path("things.pickle").write_bytes(pickler.dumps(things))
    print("RESULT", twin(torch.ones(2)).tolist(), sorted(Unfinished.__abstractmethods__))
    assert "__call__" not in vars(Wrapped)


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    main(importlib.import_module(sys.argv[1]))
    dist.destroy_process_group()
