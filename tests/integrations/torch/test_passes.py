"""What a pass over a loader is recorded as, and the faults in the data that real loaders have."""

import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from backends import on_backend
from ddp_job import BATCH, DDP, Net, batches, samples, train
from launching import alarms, told
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from distlog.analysis.record import Record
from distlog.analysis.training.passes import PASSES
from distlog.testing import run_ranks


def loader(count, seed=0):
    return DataLoader(TensorDataset(*samples(BATCH * count, seed)), BATCH)


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def passes(run, columns):
    return list(Record(run.path).select(PASSES, f"SELECT {columns} FROM passes ORDER BY serial"))


@pytest.mark.every_torch
def test_the_use_of_a_pass_is_what_the_job_did_with_its_batches():
    def job():
        model, data, held_out = DDP(Net()), loader(6), loader(4, seed=1)

        def evaluate(step):
            if step == 2:  # with neither `no_grad` nor `eval`
                for x, _ in held_out:
                    model.module(x), model(x)

        peeking = iter(data)
        held, _ = weakref.ref(peeking), next(peeking)
        del peeking
        assert held() is None  # else its workers would live on
        sum(x.mean() for x, _ in data)
        train(model, data)
        train(model, (a for a, _ in zip(data, itertools.cycle(loader(3, seed=2)))))
        with torch.no_grad():
            for x, _ in data:
                model(x)
        train(model, itertools.islice(data, 2, None))
        train(model, data, after_step=evaluate)

    run = run_ranks(job, 1)
    assert passes(run, "length, batches, ending, use") == [
        (6, 1, "left", None),
        (6, 6, "exhausted", None),
        (6, 6, "exhausted", "training"),
        (3, 3, "exhausted", "training"),
        (6, 6, "exhausted", "training"),
        (6, 6, "exhausted", "evaluation"),
        (6, 6, "exhausted", "training"),
        (6, 6, "exhausted", "training"),
        (4, 4, "exhausted", "evaluation"),
    ]
    assert passes(run, "step, steps")[2:5] == [(0, 6), (6, 3), (6, 6)]
    assert not alarms(run)


def test_of_many_passes_few_are_recorded_but_an_unusual_one_is():
    def job():
        items = [1, 2]
        data = DataLoader(Stream(lambda: items), None)
        for number in range(1000):
            items[:] = [1, 2, 3] if number == 777 else [1, 2]
            list(data)

    recorded = passes(run_ranks(job, 1), "number, batches")
    assert len(recorded) < 100 and (777, 3) in recorded


def test_a_dataset_that_can_be_read_only_once():
    def job():
        once = batches(7)
        data = DataLoader(Stream(lambda: once), None)
        train(data=(batch for _ in range(3) for batch in data))

    [found] = alarms(run_ranks(job, 2))
    assert (found.code, found.ranks, found.step) == ("empty_epoch", [0, 1], 7)
    assert "2 training passes" in found.summary and "had 7 batches" in told(found)


def test_an_iterator_that_is_made_once_for_all_epochs():
    def job():
        data = iter(loader(5))
        train(data=(batch for _ in range(3) for batch in data))

    [found] = alarms(run_ranks(job, 1))
    assert (found.code, found.step) == ("empty_epoch", 5) and "iter(loader)" in found.advice


def test_polling_chunks_and_an_empty_shard_are_no_empty_epochs():
    def job():
        model, arriving = DDP(Net()), iter([batches(3), [], [], batches(3, part=1)])
        polled = DataLoader(Stream(lambda: next(arriving)), None)
        for _ in range(4):
            train(model, polled)
        data = iter(loader(5))
        while chunk := list(itertools.islice(data, 2)):
            train(model, chunk)
        for count in (2, 0, 0):
            train(model, loader(count))

    assert not alarms(run_ranks(job, 1))


@pytest.mark.parametrize("is_split", [False, True])
def test_workers_that_each_read_the_whole_stream(is_split):
    def job():
        data = Stream(lambda: batches(6, part=get_worker_info().id if is_split else 0))
        workers = DataLoader(data, None, num_workers=2, multiprocessing_context="fork")
        # The noise hides equal batches from the model, and the echo makes equal ones.
        noisy = ((x + torch.randn_like(x) / 99, y) for x, y in workers)
        train(data=(batch for batch in noisy for _ in range(2)))

    run = run_ranks(job, 1)
    [(workers, is_persistent, start_ms, first_batch_ms)] = passes(
        run, "workers, is_persistent, start_ms, first_batch_ms"
    )
    assert (workers, is_persistent) == (2, False) and start_ms > 0 and first_batch_ms > 0
    found = [(f.code, "each batch 2 times" in f.summary) for f in alarms(run)]
    assert found == ([] if is_split else [("repeated_data", True)])


@pytest.mark.slow
@pytest.mark.parametrize("afterwards", ["training", "exit"])
def test_an_evaluation_that_ends_early_on_one_rank_has_its_counts(afterwards):
    def job(rank):
        model = DDP(Net())
        train(model, batches(5))
        with torch.no_grad():
            for x, _ in loader(3 if rank == 1 else 4):
                dist.all_reduce(model(x).mean())
        if afterwards == "training":
            train(model, batches(5))

    found = alarms(on_backend("gloo", job, ranks=2, timeout=60))[0]
    assert found.ranks == [1] and "ended after 3 batches" in told(found)
    assert "had 4" in told(found) and "same number of evaluation batches" in found.advice
