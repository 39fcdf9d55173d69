"""The sketches of DISTLOG_IDS against exact counts."""

import pickle

import numpy as np
import pytest
import torch
from exact_ids import lru_miss_rate
from hypothesis import given
from hypothesis import strategies as st

from distlog.integrations.torchrec.id_counting import Counter, Shard
from distlog.sketches import reuse

torchrec = pytest.importorskip("torchrec")
SIZE = 300_000
STREAMS = {
    "few": lambda random: random.integers(50, size=SIZE),
    "uniform": lambda random: random.integers(10_000, size=SIZE),
    "hashed": lambda random: random.integers(-(2**63), 2**63, 20_000)[
        random.integers(20_000, size=SIZE)
    ],
    "zipf": lambda random: random.zipf(1.1, SIZE) % 10**6 * 7919 % 10**6,
    "scan": lambda random: np.arange(SIZE) % 23_000 * 1024,
    "all_new": lambda random: np.arange(SIZE),
    "hot_and_cold": lambda random: np.where(
        random.random(SIZE) < 0.8,
        random.integers(5000, size=SIZE),
        random.integers(10**9, size=SIZE),
    ),
    "two_phases": lambda random: np.concatenate(
        [random.integers(rows, size=SIZE // 2) for rows in (2000, 60_000)]
    ),
}


def profile(ids, batch=1000):
    counter, found = Counter([Shard("t", 0, 0, None, False)]), []
    for part in torch.from_numpy(ids).split(batch):
        counter.add(torchrec.KeyedJaggedTensor(["f"], part, lengths=torch.tensor([len(part)])))
    counter.summarise(found.extend)
    return counter, found[0]


@given(st.lists(st.integers(0, 500), max_size=70, unique=True))
def test_earlier_values_that_are_smaller_are_counted(values):
    expected = [sum(other <= value for other in values[:at]) for at, value in enumerate(values)]
    assert reuse._smaller_before(np.array(values, np.int64)).tolist() == expected


@pytest.mark.parametrize("name", STREAMS)
def test_distinct_ids_and_misses_are_within_their_bounds(name):
    ids = STREAMS[name](np.random.default_rng(0))
    _, found = profile(ids)
    assert found.lookups == SIZE
    assert found.distinct_ids == pytest.approx(len(np.unique(ids)), rel=0.05)
    for rows in (3000, 8000, 40_000):
        missed = np.interp(rows, *zip(*found.misses, strict=True))
        assert missed / SIZE == pytest.approx(lru_miss_rate(ids.tolist(), rows), abs=0.03), rows


def test_the_hottest_ids_have_their_shares():
    ids = STREAMS["zipf"](np.random.default_rng(1))
    values, counts = np.unique(ids, return_counts=True)
    for (id_, lookups), at in zip(profile(ids)[1].hot_ids[:4], np.argsort(-counts), strict=False):
        assert id_ == values[at] and lookups == pytest.approx(counts[at], rel=0.1)


@pytest.mark.slow
def test_large_caches_are_told_from_thinner_samples_in_the_same_memory():
    """Of uniform ids, a full cache misses the share that it does not hold."""
    distinct, lookups = 1_000_000, 12_000_000
    counter, found = profile(np.random.default_rng(0).integers(distinct, size=lookups), 100_000)
    for rows in (100_000, 500_000):
        missed = np.interp(rows, *zip(*found.misses, strict=True))
        assert missed / lookups == pytest.approx(1 - rows / distinct, abs=0.03)
    assert len(pickle.dumps(counter)) < 500_000
