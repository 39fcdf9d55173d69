"""A multiprocess gloo test: `pytest examples/test_gloo.py`."""

import torch
import torch.distributed as dist

import distlog


def add_up_ranks(rank):
    total = torch.tensor(rank)
    dist.all_reduce(total)
    distlog.event("total", value=total)


def test_every_rank_gets_the_sum():
    run = distlog.testing.run_ranks(add_up_ranks, world_size=3)
    assert [(event.ranks, event.data) for event in run.events("total")] == [
        ([0, 1, 2], {"value": 3})
    ]
