"""A rank has run out of data only if its iterator was seen to end, however its loop is written."""

import pytest
import torch
import torch.distributed as dist
from backends import BACKENDS, on_backend
from ddp_job import batches, once, train
from launching import alarms
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow


def loader(steps):
    return DataLoader(list(batches(steps)), batch_size=None)


def log_mean():
    dist.all_reduce(torch.ones(1))


def first_alarm(job, backend="gloo"):
    first = alarms(on_backend(backend, job))[0]
    return first.code, first.ranks, "ran out of data" in first.summary


@BACKENDS
@pytest.mark.parametrize("afterwards", [dist.barrier, log_mean], ids=["barrier", "all_reduce"])
def test_a_loader_that_ends_early_is_a_hang(backend, afterwards):
    def job(rank):
        train(data=loader(6 if rank == 1 else 12))
        afterwards()
        dist.barrier()

    assert first_alarm(job, backend) == ("hang", [1], True)


@BACKENDS
def test_a_range_that_ends_early_is_a_mismatch_of_the_same_rank(backend):
    def job(rank):
        total, grad_accum = 12 if rank == 1 else 24, 2
        data = list(batches(total))
        train(data=(data[step] for step in range(total // grad_accum)))
        dist.barrier()

    assert first_alarm(job, backend) == ("collective_mismatch", [1], False)


def test_the_end_of_a_loader_is_seen_inside_a_loop_over_a_range():
    def until_it_ends(data, total, grad_accum):
        for _ in range(total // grad_accum):
            if (batch := next(data, None)) is None:
                return
            yield batch

    def job(rank):
        train(data=until_it_ends(iter(loader(6 if rank == 1 else 12)), 24, 2))
        dist.barrier()

    assert first_alarm(job) == ("hang", [1], True)


def test_the_end_of_an_evaluation_is_no_end_of_data():
    def evaluate():
        list(loader(2))
        log_mean()

    found = first_alarm(lambda rank: train(data=loader(12), after_step=once(1, evaluate)))
    assert found == ("collective_mismatch", [1], False)


def test_a_call_of_one_rank_between_epochs_is_a_mismatch():
    def two_epochs():
        yield from loader(6)
        if dist.get_rank() == 1:
            log_mean()
        yield from loader(6)

    assert first_alarm(lambda rank: train(data=two_epochs())) == ("collective_mismatch", [1], False)
