"""Ranks that get each other's batches some steps apart."""

import random

import pytest
from made_up import MadeUp

from distlog.analysis.findings.learning import shared_batches
from distlog.analysis.record import Record
from distlog.events.learning import Batch
from distlog.recording import schedule


def job(batch_of, ranks=2, calls=1, replicas=None):
    """`batch_of` is given a rank and the number of its batch."""
    made = MadeUp(ranks)
    for step in filter(schedule.is_compared, range(200)):
        for rank in made.ranks:
            group = replicas(rank) if replicas else f"0-{ranks - 1}"
            for turn in range(step * calls, (step + 1) * calls):
                made.add(Batch(fingerprint=batch_of(rank, turn), replicas=group), step, [rank])
    return made


def warnings(made):
    return list(shared_batches.find(Record(made.load().path)))


@pytest.mark.parametrize(("shift", "calls"), [(1, 1), (3, 1), (50, 1), (3, 4)])
def test_one_rank_is_some_batches_ahead(shift, calls):
    [found] = warnings(job(lambda rank, turn: turn + shift * (rank == 0), calls=calls))
    assert found.ranks == [0, 1]
    assert f"rank 1 trains on the batches of rank 0, {shift} batch" in found.summary


def test_each_rank_starts_a_batch_further_in_one_short_file():
    [found] = warnings(job(lambda rank, turn: (turn + rank) % 20, ranks=4))
    assert found.ranks == [0, 1, 2, 3]


def shuffled(rank, turn):
    epoch, place = divmod(2 * turn + rank, 12)
    return random.Random(epoch).sample(range(12), 12)[place]


@pytest.mark.parametrize(
    "batch_of",
    [
        pytest.param(lambda rank, turn: (turn + 10 * rank) % 20, id="each-from-its-own-place"),
        pytest.param(lambda rank, turn: (turn + 50 * rank) % 100, id="shards-in-turn"),
        pytest.param(shuffled, id="whole-batches-dealt-anew"),
        pytest.param(lambda rank, turn: 7, id="one-synthetic-batch"),
    ],
)
def test_epochs_in_which_batches_change_ranks_are_healthy(batch_of):
    assert not warnings(job(batch_of))


def test_ranks_of_one_tensor_parallel_group_may_share_batches():
    made = job(lambda rank, turn: 2 * turn + rank // 2, 4, replicas=lambda r: ("0,2", "1,3")[r % 2])
    assert not warnings(made)
