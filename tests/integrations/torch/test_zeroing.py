"""Training loops that keep their gradients, and those that only seem to."""

import multiprocessing

import pytest
import torch
from ddp_job import DDP, Net, batches
from launching import alarms
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from versions import FSDP2_ON_CPU

from distlog.analysis.record import Record
from distlog.events.zeroing import Zeroing
from distlog.testing import run_ranks


def loop(model, clear=lambda: None, passes=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for index, (x, y) in enumerate(batches(12 * passes), 1):
        mse_loss(model(x), y).backward()
        if index % passes == 0:
            optimizer.step()
            clear()


def test_a_loss_that_climbs_since_the_gradients_are_never_zeroed():
    def job(rank):
        torch.manual_seed(0)
        teacher = torch.randn(16, 8)
        model = DDP(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(1 + rank)
        for x in torch.randn(120, 64, 16):
            cross_entropy(model(x), (x @ teacher).argmax(1)).backward()
            optimizer.step()

    [found] = alarms(run_ranks(job, 2))
    assert (found.code, found.ranks) == ("diverging", []) and 30 < found.step < 70
    assert found.summary.startswith("the gradients are never zeroed")


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: DDP(Net(), gradient_as_bucket_view=True), id="ddp"),
        pytest.param(sharded, id="fsdp2", marks=FSDP2_ON_CPU),
    ],
)
def test_kept_gradients_are_found_before_the_loss_rises(build):
    [found] = alarms(run_ranks(lambda: loop(build(), passes=2), 2))
    assert (found.code, found.ranks) == ("not_learning", [])
    assert found.summary.startswith("the gradients are never zeroed")


def through_data(factor):
    """`.data` leaves the gradient's version as it was."""
    model = Net()
    loop(model, lambda: [weight.grad.data.mul_(factor) for weight in model.parameters()], passes=3)


def with_copies_of_the_weights():
    """The copies' gradients are overwritten, and so never need zeroing."""
    model = Net()
    copies = [weight.detach().clone() for weight in model.parameters()]
    for copy in copies:
        copy.grad = torch.ones_like(copy)
    optimizer = torch.optim.SGD(copies, lr=1e-3)
    for x, y in batches(12):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for copy, weight in zip(copies, model.parameters(), strict=True):
            copy.grad.copy_(weight.grad)
        optimizer.step()


def as_opponents():
    """Each one's pass adds to the other's gradients, which are zeroed only before its own pass."""
    model = Net()
    optimizers = [torch.optim.SGD(part.parameters(), lr=1e-3) for part in (model.body, model.head)]
    for x, y in batches(12):
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=False)
            mse_loss(model(x), y).backward()
            optimizer.step()


@pytest.mark.every_torch
def test_gradients_that_are_cleared_in_other_ways_are_not_kept():
    def job():
        through_data(0)
        through_data(0.9)  # as a momentum
        with_copies_of_the_weights()
        as_opponents()

    events = Record(run_ranks(job, 1).path).typed(Zeroing)
    assert [event.data.is_kept for event in events] == [False] * 5


def test_a_forked_process_follows_an_optimizer_that_its_parent_was_done_with():
    def job():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

        def train(clear):
            for x, y in batches(12):
                mse_loss(model(x), y).backward()
                optimizer.step()
                clear()

        train(optimizer.zero_grad)
        child = multiprocessing.get_context("fork").Process(target=train, args=[lambda: None])
        child.start()
        child.join()

    events = Record(run_ranks(job, 1).path).typed(Zeroing)
    assert {event.data.is_kept for event in events} == {False, True}
