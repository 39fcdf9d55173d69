"""The most operations that a kind of GPU can do, by its maker's data sheet."""

import re
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.events.hardware import Gpu

# These are dense bfloat16 TFLOPS, by a pattern of NVML's name. The first that matches counts.
_TERAFLOPS = {
    r"H[128]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"G?H[128]00": 989,
    r"GB200": 2500,
    r"B200": 2250,
    r"A[18]00": 312,
    r"A30": 165,
    r"A40": 150,
    r"A10": 125,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
}


class Peak(NamedTuple):
    gpu: str
    teraflops: int


def _of_name(name: str) -> Peak | None:
    if "MIG" in name:  # a slice of a GPU
        return None
    found = (peak for pattern, peak in _TERAFLOPS.items() if re.search(rf"\b{pattern}\b", name))
    return next((Peak(name, peak) for peak in found), None)


def of_gpus(record: Record, attempt: int) -> Peak | None:
    """Returns None unless all the job's GPUs are of one kind."""
    names = {event.data.name or "" for event in record.typed(Gpu, attempt)}
    return _of_name(names.pop()) if len(names) == 1 else None
