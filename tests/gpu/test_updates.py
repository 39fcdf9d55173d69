"""Measuring an update copies no weight or gradient, and never waits for the GPU."""

import fake_gpu
import torch
from on_gpus import on_gpus
from torch import nn

MIB = 1 << 20


def test_a_thousand_weights_of_16_bits_and_a_huge_one():
    def job(rank):
        shapes = [(1 << 14, 1 << 14), *[(64, 64)] * 1000]
        model = nn.Linear(1, 1, device=rank)
        model.more = nn.ParameterList(
            torch.empty(shape, dtype=torch.bfloat16, device=rank) for shape in shapes
        )
        for weight in model.more:
            weight.grad = torch.empty_like(weight)
        optimizer, before = torch.optim.SGD(model.parameters(), lr=0.01), fake_gpu.counts()
        for _ in range(3):
            model(torch.empty(1, device=rank)).sum().backward()
            optimizer.step()
        made = fake_gpu.counts() - before
        return [torch.cuda.max_memory_reserved(), made["syncs"], made["blocking_copies"]]

    on, off = (on_gpus(job, 1, recorded=recorded) for recorded in (True, False))
    assert len(on.run.events("torch.weight_update")) == 3
    assert on.results[0][0] - off.results[0][0] <= 4 * MIB
    assert on.results[0][1:] == off.results[0][1:]
