"""The figures of a whole job, from made-up views of its ranks."""

import pytest
from launching import cli_json
from made_up import MadeUp, applied

from distlog.events.hardware import Gpu
from distlog.events.layout import RankLayout
from distlog.events.learning import Batch
from distlog.events.timing import TimeWindow


def perf(gpu, frozen=0):
    """Two ranks share a batch of 8 x 1,000 tokens, in steps of one second."""
    made = MadeUp().add(Gpu(uuid="GPU-1", index=0, name=gpu), ranks=[None])
    made.add(RankLayout(groups={"tensor": "0-1"}, parameters=10**10, frozen_parameters=frozen))
    for step in range(5):
        made.add(Batch(fingerprint=step, samples=8, tokens=8000), step)
        times = {"spent_ms": [0, 1000, 0, 0, 0, 0], "lengths_ms": [1000]}
        made.add(TimeWindow(number=step, end_us=made.us, steps=1, samples=8, **times), step)
    return cli_json("perf", made.load().path)


@pytest.mark.parametrize(
    ("gpu", "frozen", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 0, 6e10 * 8000 / (2 * 989e12)),
        ("NVIDIA H100 PCIe", 0, 6e10 * 8000 / (2 * 756e12)),
        ("NVIDIA A100-SXM4-80GB", 10**10 // 2, 5e10 * 8000 / (2 * 312e12)),
        ("A GPU of next year", 0, None),
    ],
)
def test_utilisation_where_the_peak_is_known(gpu, frozen, expected):
    found = perf(gpu, frozen)
    assert (found["tokens_per_second"], found["tokens_seen"]) == (8000, 40_000)
    assert found["mfu"] == pytest.approx(expected)
    assert (gpu in (found["mfu_formula"] or "")) == bool(expected)


def test_each_table_counts_once_among_the_parameters():
    made = MadeUp().add(applied(a=0, b=1)).add(RankLayout(groups={"data": "0-1"}, parameters=7))
    assert cli_json("show", made.load().path)["parameters"] == 7 + 2 * 1000 * 16


def test_a_run_with_no_model_has_no_layout():
    shown = cli_json("show", MadeUp().load().path)
    assert (shown["layout"], shown["parameters"]) == (None, None)
