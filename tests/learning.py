"""A small regression under DDP, with room for a fault."""

import torch
import torch.distributed as dist
from torch import nn

WIDTH, BATCH = 8, 16
DDP = nn.parallel.DistributedDataParallel


class Net(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        between = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(WIDTH, 16), between, nn.ReLU())
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.body(x)).squeeze(1)


def samples(count, seed):
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1)


def batches(steps=20, part=None):
    part = dist.get_rank() if part is None else part
    return (samples(BATCH, step * 100 + part) for step in range(steps))


def spoilt(steps, rank, at, factor):
    """One batch of one rank has its targets multiplied."""
    for step, (x, y) in enumerate(batches(steps)):
        yield x, y * factor if (dist.get_rank(), step) == (rank, at) else y


def train(model, data=None, optimizer=None, after_step=lambda step: None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), lr=0.01), []
    for step, (x, y) in enumerate(batches() if data is None else data):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        after_step(step)
    return losses
