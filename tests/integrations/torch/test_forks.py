"""A rank that is forked after a warm-up is recorded like one that starts afresh."""

import collections
import multiprocessing

import pytest
import torch
from ddp_job import Net, batches
from launching import alarms
from torch.nn.functional import mse_loss

import distlog
from distlog.testing import run_ranks

OF_TRAINING = (
    "torch.batch",
    "torch.checked_weights",
    "torch.checksums",
    "torch.first_rates",
    "torch.model",
    "torch.optimizer",
    "torch.updated_weights",
    "torch.weight_update",
    "torch.zeroing",
)


def build():
    model = Net()
    return model, torch.optim.SGD(model.parameters(), lr=1e-4)


def train(model, optimizer, steps, zeroes=False):
    for x, y in batches(steps, part=0):
        if zeroes:
            optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


def summary(job, folder):
    run = run_ranks(job, 1, dir=str(folder))
    counts = collections.Counter(event.kind for event in run.events())
    series = {event.data["name"] for event in run.events("job.metric_name")}
    return [found.code for found in alarms(run)], series, {k: counts[k] for k in OF_TRAINING}


def warm_up_and_fork(folder, results):
    torch.set_num_threads(1)
    distlog.init(dir=str(folder / "warm-up"))
    model, optimizer = build()
    train(model, optimizer, 100, zeroes=True)
    others = [build() for _ in range(20)]  # more than distlog follows in one process
    for other in others:
        train(*other, 2, zeroes=True)
    inherited = summary(lambda: train(model, optimizer, 40), folder / "inherited")
    results.send((inherited, summary(lambda: train(*build(), 40), folder / "new")))


@pytest.mark.every_torch
def test_a_rank_that_is_forked_after_a_warm_up_is_sampled_like_a_fresh_one(tmp_path):
    fresh = summary(lambda: train(*build(), 40), tmp_path / "fresh")
    assert fresh[:2] == (["not_learning"], {"loss", "lr"}) and all(fresh[2].values())

    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    parent = context.Process(target=warm_up_and_fork, args=(tmp_path, theirs))
    parent.start()
    theirs.close()
    inherited, new = ours.recv()
    parent.join()
    assert new == fresh
    # A new model is known only from its first update on, and an inherited one from its first call.
    assert inherited[:2] == fresh[:2]
    assert all(0 <= inherited[2][kind] - count <= 1 for kind, count in fresh[2].items())
