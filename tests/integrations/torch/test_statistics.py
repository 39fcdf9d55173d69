"""Summaries against a float64 reference."""

import math
import statistics as exact
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from distlog.integrations.torch.tensors import pieces, statistics

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]


def summary(tensor, as_on_a_gpu=False, piece_values=1 << 16):
    found, shortcut = statistics.describe("", tensor), statistics._has_finite_extremes
    has_finite_extremes = (lambda *args: False) if as_on_a_gpu else shortcut
    with (
        mock.patch.object(pieces, "MAX_VALUES", piece_values),
        mock.patch.object(statistics, "_has_finite_extremes", has_finite_extremes),
    ):
        statistics.measure([found], [tensor], lambda: None)
    return found


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@given(
    values=st.lists(st.floats(-1e300, 1e300) | st.floats(width=32) | st.just(0.0), min_size=1),
    dtype=st.sampled_from(FLOATS),
    piece_values=st.sampled_from([1, 3, 1000]),
)
@example(values=[1e-320, 3e-321, 0.0], dtype=torch.float64, piece_values=1)
def test_floats_match_the_reference(as_on_a_gpu, values, dtype, piece_values):
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    wide, found = tensor.double().numpy(), summary(tensor, as_on_a_gpu, piece_values)
    counts = (wide == 0).sum(), numpy.isnan(wide).sum(), numpy.isinf(wide).sum()
    assert (found.zeros, found.nans, found.infinities) == counts
    finite = wide[numpy.isfinite(wide)].tolist()
    if not finite:
        assert (found.min, found.max, found.mean, found.std) == (None,) * 4
        return
    assert (found.min, found.max) == (min(finite), max(finite))
    scale = max(map(abs, finite)) or 1
    error = max(1e-9, math.ulp(0) / scale)  # the mean of subnormal floats may lie between two
    assert found.mean / scale == pytest.approx(exact.mean(v / scale for v in finite), abs=error)
    assert found.std / scale == pytest.approx(exact.pstdev([v / scale for v in finite]), abs=error)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_integers_keep_their_extremes_exactly(values):
    found = summary(torch.tensor(values), piece_values=3)
    assert (found.min, found.max, found.zeros) == (min(values), max(values), values.count(0))
    assert found.mean == pytest.approx(exact.mean(values), abs=max(map(abs, values)) * 1e-12)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_small_spread_about_a_large_mean_survives(as_on_a_gpu):
    tensor = (1000 + 0.01 * torch.randn(700, 300, generator=torch.Generator().manual_seed(0))).t()
    expected = tensor.double().numpy().std()
    assert summary(tensor, as_on_a_gpu).std == pytest.approx(expected, rel=1e-9)


def test_a_constant_has_itself_as_its_mean_and_no_spread():
    found = summary(torch.full((100,), 0.1, dtype=torch.float64), piece_values=7)
    assert (found.mean, found.std) == (0.1, 0)


def test_an_expanded_tensor_counts_each_repeat_and_reads_what_is_stored():
    stored = torch.tensor([9, 0, torch.nan, 2, -torch.inf, 4, 0, 4])[1:]
    found = summary(stored[None, :, None].expand(2**20, 7, 2**20))
    assert (found.zeros, found.nans, found.infinities) == (2 * 2**40, 2**40, 2**40)
    assert (found.min, found.max, found.mean) == (0, 4, 2)
    assert found.std == pytest.approx(exact.pstdev([0, 2, 4, 0, 4]))


def test_empty_and_boolean_tensors():
    assert summary(torch.empty(0, 3)).mean is None
    found = summary(torch.tensor([True, False, True, True]))
    assert (found.min, found.max, found.mean, found.zeros) == (0, 1, 0.75, 1)
