"""Summaries against a float64 reference."""

import statistics as exact

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distlog.integrations.torch.tensors import statistics

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PATHS = [statistics.measure, lambda tensor: statistics._of_any(tensor.reshape(-1))]


def summary(tensor, measure=statistics.measure):
    found = statistics.describe("", tensor)
    statistics.fill(found, measure(tensor).tolist())
    return found


@pytest.mark.parametrize("measure", PATHS, ids=["on_cpu", "as_on_a_gpu"])
@given(
    values=st.lists(st.floats(-1e300, 1e300) | st.floats(width=32) | st.just(0.0), min_size=1),
    dtype=st.sampled_from(FLOATS),
)
def test_floats_match_the_reference(measure, values, dtype):
    tensor = torch.tensor(values, dtype=torch.float64).to(dtype)
    wide, found = tensor.double().numpy(), summary(tensor, measure)
    counts = (wide == 0).sum(), numpy.isnan(wide).sum(), numpy.isinf(wide).sum()
    assert (found.zeros, found.nans, found.infinities) == counts
    finite = wide[numpy.isfinite(wide)].tolist()
    if not finite:
        assert (found.min, found.max, found.mean, found.std) == (None,) * 4
        return
    assert (found.min, found.max) == (min(finite), max(finite))
    scale = max(map(abs, finite)) or 1
    assert found.mean / scale == pytest.approx(exact.mean(v / scale for v in finite), abs=1e-9)
    assert found.std / scale == pytest.approx(exact.pstdev([v / scale for v in finite]), abs=1e-9)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_integers_keep_their_extremes_exactly(values):
    found = summary(torch.tensor(values))
    assert (found.min, found.max, found.zeros) == (min(values), max(values), values.count(0))
    assert found.mean == pytest.approx(exact.mean(values), abs=max(map(abs, values)) * 1e-12)


@pytest.mark.parametrize("measure", PATHS, ids=["on_cpu", "as_on_a_gpu"])
def test_a_small_spread_about_a_large_mean_survives(measure):
    tensor = (1000 + 0.01 * torch.randn(700, 300, generator=torch.Generator().manual_seed(0))).t()
    assert summary(tensor, measure).std == pytest.approx(tensor.double().numpy().std(), rel=1e-9)


def test_empty_and_boolean_tensors():
    assert summary(torch.empty(0, 3)).mean is None
    found = summary(torch.tensor([True, False, True, True]))
    assert (found.min, found.max, found.mean, found.zeros) == (0, 1, 0.75, 1)
