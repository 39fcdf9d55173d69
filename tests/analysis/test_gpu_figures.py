"""The GPUs' samples are reduced for each rank, and explain a straggler only by a lower clock."""

import pytest
from made_up import MadeUp

from distlog.analysis.findings.finding import Finding
from distlog.analysis.findings.speed.throttling import with_gpu_cause
from distlog.analysis.hardware import figures
from distlog.analysis.record import Record
from distlog.analysis.run import Run
from distlog.events.hardware import GpuSample, GpuSamples
from distlog.report import gpus

POWER_CAP, HEAT = 0x4, 0x40


def sampled(clock_mhz, reasons):
    """Rank 0 is at its power cap. Both ends are idle, and the last GPU gives no figure."""
    made = MadeUp(ranks=3)
    for step, watts in ((None, 70), (1, 600), (2, 700), (3, 70)):
        samples = [
            GpuSample(0, 4, 100, 60 + (step or 0), watts, 1800, 1 << 30, POWER_CAP),
            GpuSample(1, 5, 50, 90, 300, clock_mhz, 1 << 30, reasons),
            GpuSample(2, 6, *[None] * 6),
        ]
        made.add(GpuSamples(us=made.us, samples=samples), step, [None])
    return Record(made.load().path)


def test_samples_are_reduced_without_the_start_up_and_the_exit():
    record = sampled(900, HEAT)
    first, *_ = found = figures.of_attempt(record, 0)
    assert (first.gpu, first.samples, first.watts, first.celsius) == (4, 2, 650, 62)
    expected = "75% utilised, at 475 W each, up to 90 C (rank 1), throttled on rank 1"
    assert figures.overview(found) == expected
    assert [gpu.samples for gpu in figures.latest(record, 0)] == [4, 4, 4]
    chart, grid = gpus.section(record).blocks
    assert chart.views[2].lines[0].y == [600, 700, 70] and len(grid.rows) == 3
    query = "SELECT gpu, step, watts FROM gpus WHERE time IS NOT NULL ORDER BY watts DESC LIMIT 1"
    assert Run(record.path).sql(query) == [{"gpu": 4, "step": 2, "watts": 700}]


@pytest.mark.parametrize(
    ("clock_mhz", "reasons", "cause"),
    [(900, HEAT, "heat"), (900, POWER_CAP, "power cap"), (1700, POWER_CAP, None), (345, 0, None)],
)
def test_a_straggler_is_put_down_to_its_gpu_only_if_that_was_held_back(clock_mhz, reasons, cause):
    plain = Finding(code="straggler", severity="warning", ranks=[1], summary="")
    evidence = with_gpu_cause(plain, sampled(clock_mhz, reasons)).evidence
    assert [item.rpartition(": ")[2] for item in evidence] == ([f"{cause}."] if cause else [])
