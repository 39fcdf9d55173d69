"""The sketches of DISTLOG_IDS against exact counts."""

import pickle

import numpy as np
import pytest
import torch
from exact_ids import lru_miss_rate
from hypothesis import given
from hypothesis import strategies as st

from distlog.integrations.torchrec.id_counting import CountedShard, Counter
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
    counter, found = Counter([CountedShard("t", 0, 0, None, False)]), []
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
        assert id_ == values[at] and lookups == pytest.approx(counts[at], abs=0.005 * SIZE)


@pytest.mark.slow
def test_large_caches_are_told_from_thinner_samples_in_the_same_memory():
    """Of uniform ids, a full cache misses the share that it does not hold."""
    distinct, lookups = 1_000_000, 12_000_000
    counter, found = profile(np.random.default_rng(0).integers(distinct, size=lookups), 100_000)
    for rows in (100_000, 500_000):
        missed = np.interp(rows, *zip(*found.misses, strict=True))
        to_fill = -distinct * np.log(1 - rows / distinct)
        expected = rows + (lookups - to_fill) * (1 - rows / distinct)
        assert missed / lookups == pytest.approx(expected / lookups, abs=0.03)
    assert len(pickle.dumps(counter)) < 500_000


@pytest.mark.parametrize("shift", [32, 40])
def test_ids_that_are_packed_into_high_bits_are_counted(shift):
    assert profile(np.arange(20_000) << shift)[1].distinct_ids == pytest.approx(20_000, rel=0.05)


def test_a_light_table_beside_a_heavy_one_gets_no_false_hot_ids():
    counter, found = Counter([CountedShard(name, 0, 0, None, False) for name in "ab"]), []
    for _ in range(20):
        ids, lengths = torch.randint(10**6, (100_512,)), torch.tensor([100_000, 512])
        counter.add(torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=lengths))
    counter.summarise(found.extend)
    assert sum(lookups for _, lookups in found[1].hot_ids[:10]) / found[1].lookups < 0.01


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_keys_that_span_the_pieces_of_a_huge_batch_keep_their_own_ids(as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(Counter, "_is_for_gpu", pretend_to_be_on_a_gpu)
    shards = [CountedShard(name, 0, 0, None, False) for name in "ab"]
    counter, found = Counter([shards[0], None, shards[1], shards[0]]), []
    keys = [np.arange(300_000) % 40_000, np.arange(70_000), np.full(400_000, 5), np.full(9, 77)]
    ids = torch.from_numpy(np.concatenate([*keys, np.arange(1000)])).int()  # padded
    lengths = torch.tensor([len(of_key) for of_key in keys])
    counter.add(torchrec.KeyedJaggedTensor(list("wxyz"), ids, lengths=lengths))
    counter.summarise(found.extend)
    assert [shard.lookups for shard in found] == [300_009, 400_000]
    assert [shard.distinct_ids for shard in found] == pytest.approx([40_000, 1], rel=0.05)
    assert found[1].hot_ids == [(5, 400_000)]
    missed = np.interp(20_000, *zip(*found[0].misses, strict=True))
    assert missed == pytest.approx(300_000, rel=0.03)  # a scan defeats a smaller cache


def pretend_to_be_on_a_gpu(counter, ids):
    counter._gpu_slots = counter._empty_slots("cpu")
    return True
