"""A small DDP training loop, with places for a test to put its fault."""

import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

WIDTH, BATCH, STEPS, FAULT_STEP = 8, 16, 20, 5


class Net(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(WIDTH, 16), middle, nn.ReLU())
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x)).squeeze(1)


def replicated(model, **options):
    # From torch 2.15, DDP's first check needs a kernel's result, which the fake GPUs do not have.
    if torch.__version__ >= (2, 15) and next(model.parameters()).is_cuda:
        options["init_sync"] = False
    return DDP(model, **options)


def samples(count, seed):
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed), device="cpu")
    x = x.to(torch.empty(0).device, non_blocking=True)  # to the GPU, where that is the default
    return x, x.sum(1)


def batches(steps=STEPS, part=None):
    part = dist.get_rank() if part is None else part
    return (samples(BATCH, step * 100 + part) for step in range(steps))


def spoilt(steps, rank, at, factor):
    """One batch of one rank has its targets multiplied."""
    for step, (x, y) in enumerate(batches(steps)):
        yield x, y * factor if (dist.get_rank(), step) == (rank, at) else y


def train(
    model=None,
    data=None,
    optimizer=None,
    *,
    after_step=lambda step: None,
    skip=lambda step: False,
    lr=0.01,
):
    model = replicated(Net()) if model is None else model
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=lr)
    for step, (x, y) in enumerate(batches() if data is None else data):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        if skip(step):
            continue
        loss.backward()
        optimizer.step()
        after_step(step)


def once(rank, action=lambda: True, step=FAULT_STEP):
    return lambda now: action() if (dist.get_rank(), now) == (rank, step) else None


def wait_for_data():
    threading.Event().wait(300)
