"""Finds the GPUs that their driver held at a much lower clock than their peers."""

from distlog.analysis.hardware.figures import GpuFigures

_LEAST_SHARE = 0.2  # of the samples; a rank may turn slow late in a run
_MOST_CLOCK = 0.8  # of its peers' clock; healthy GPUs at their power caps differ by less


def is_throttled(gpu: GpuFigures, usual_mhz: float) -> bool:
    is_slow = (gpu.slowed_clock_mhz or usual_mhz) <= _MOST_CLOCK * usual_mhz
    return is_slow and gpu.slowed_share >= _LEAST_SHARE
