"""non_finite, id_out_of_range and feature_order."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import JOBS, alarms, forked
from small_model import BATCH, CPU, KEYS, ROWS, Model, planned
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from distlog.integrations.torchrec import id_checks, jagged
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow

FAULTS = JOBS / "faults.py"


def test_bad_id_names_table_feature_rank_and_example():
    [finding] = alarms(forked(FAULTS, "bad_id"))
    assert (finding.code, finding.tables, finding.ranks) == ("id_out_of_range", ["t_item"], [0])
    assert "'item' has 100000" in finding.summary


@given(
    bags=st.lists(st.lists(st.integers(-3, 12), max_size=5), min_size=1, max_size=5),
    limit=st.integers(1, 10) | st.just(2**33),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    piece_ids=st.sampled_from([1, 4, 100]),
)
def test_bad_ids_are_counted_per_key(bags, limit, dtype, piece_ids):
    ids = torch.tensor([*(value for bag in bags for value in bag), -99], dtype=dtype)  # padded
    ends = torch.tensor([len(bag) for bag in bags]).cumsum(0)
    bad = [[value for value in bag if not 0 <= value < limit] for bag in bags]
    with mock.patch.object(id_checks, "_PIECE_IDS", piece_ids):
        counts, examples = id_checks._count_bad(ids, ends, [limit] * len(bags)).tolist()
    assert counts == [len(own) for own in bad]
    assert all(own[0] == example for own, example in zip(bad, examples, strict=True) if own)
    assert id_checks._all_within(ids, ends, [limit] * len(bags)) == (not any(bad))


def test_keys_with_many_bags_each_end_where_torchrec_says():
    bags = [[700_000], [0], [3], [500_000]]
    lengths = torch.randint(3, (1_200_003,), dtype=torch.int32)
    ids = torch.zeros(int(lengths.sum()), dtype=torch.int32)
    features = KeyedJaggedTensor(list("abcd"), ids, lengths=lengths, stride_per_key_per_rank=bags)
    from_lengths = jagged.key_ends(features).tolist()
    features.offsets()
    assert from_lengths == jagged.key_ends(features).tolist() == features.offset_per_key()[1:]


@pytest.mark.parametrize("sharding", ["mixed", "column_wise"])
def test_ids_that_itep_remaps_raise_no_alarm(sharding):
    run = forked(JOBS / "pruned_model.py", f"--sharding={sharding}", "--steps=10")
    assert "id_out_of_range" not in [finding.code for finding in run.findings]


def test_nan_input_names_rank_step_and_input():
    [finding] = alarms(forked(FAULTS, "nan_input"))
    assert (finding.code, finding.ranks, finding.step) == ("non_finite", [1], 3)
    assert "dense_features" in finding.summary


def test_between_samples_the_loss_gives_the_rank_and_step():
    finding = alarms(forked(FAULTS, "nan_input", 137))[0]
    assert (finding.code, finding.ranks, finding.step) == ("non_finite", [1], 137)


def test_between_samples_and_with_no_loss_no_rank_is_blamed():
    finding = alarms(forked(FAULTS, "nan_input", 137, disable="metrics.loss"))[0]
    assert (finding.code, finding.ranks, finding.step) == ("non_finite", [], None)
    assert "between step 137 and step 140" in finding.summary
    assert "DISTLOG_WATCH_EVERY=1" in finding.advice


def test_with_the_named_setting_it_is_exact():
    finding = alarms(forked(FAULTS, "nan_input", 137, watch_every=1, watch="bottom,top"))[0]
    assert (finding.ranks, finding.step) == ([1], 137)
    assert "is bottom, on rank 1 at step 137" in finding.evidence[0]


def test_a_nan_made_in_the_model_names_its_module():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    def job(rank):
        model = nn.Sequential(nn.Identity(), Root(), nn.Linear(2, 1))
        model = DistributedDataParallel(model)
        for step in range(4):
            model(torch.full((2,), -1.0 if (rank, step) == (0, 3) else 1.0)).sum().backward()

    [finding] = alarms(run_ranks(job, 2, watch="*"))
    assert (finding.ranks, finding.step) == ([0], 3)
    assert "tensor that is not finite is 1, on rank 0" in " ".join(finding.evidence)


def test_a_mask_in_the_input_is_no_alarm():
    def job():
        model = DistributedDataParallel(nn.Sequential(nn.Softmax(0), nn.Linear(2, 1)))
        model(torch.tensor([0, -torch.inf])).sum().backward()

    assert [(f.code, f.severity) for f in run_ranks(job, 1).findings] == [("non_finite", "note")]


def test_feature_order_names_rank_step_and_tables():
    [finding] = alarms(forked(FAULTS, "feature_order"))
    assert (finding.code, finding.ranks, finding.step) == ("feature_order", [1], 2)
    assert finding.tables == ["t_item", "t_user"]


def test_keys_that_differ_between_ranks():
    def job(rank):
        model = Model()
        model = DistributedModelParallel(model, device=CPU, plan=planned(model))
        ids, keys = torch.randint(ROWS, (5 * BATCH,)), KEYS[::-1] if rank == 2 else KEYS
        model(KeyedJaggedTensor(keys, ids, lengths=torch.ones_like(ids))).backward()

    finding = next(f for f in run_ranks(job, 3).findings if f.code == "feature_order")
    assert (finding.severity, finding.ranks) == ("warning", [2])


def test_a_lasting_nan_is_found_after_a_hundred_that_passed():
    def job():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for step in range(230):
            is_bad = step % 2 if step < 200 else step >= 220
            model(torch.tensor([math.inf if is_bad else 1.0]))

    [finding] = alarms(run_ranks(job, 1, watch_every=1))
    assert (finding.code, finding.severity, finding.step) == ("non_finite", "error", 220)
