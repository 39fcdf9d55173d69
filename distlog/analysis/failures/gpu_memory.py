"""Works out what filled a GPU, from torch's error and from the rank's readings before it."""

import itertools
import re
from typing import NamedTuple

from distlog.events.out_of_memory import Reading

_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMG]iB)"
_UNIT_BYTES = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_SETTLING_STEPS = 2  # the first update makes the optimizer's state, and DDP then moves its buckets
_LEAST_READINGS = 4
_LEAST_GROWTH_PART = 0.05  # of the GPU; less cannot be what filled it
_LEAST_RISING_PART = 0.6  # of the readings, which tells a leak from one jump


class ErrorSizes(NamedTuple):
    """These are the sizes that torch's error gives, in bytes."""

    wanted: int
    capacity: int
    free: int
    allocated: int  # in tensors
    fragments: int  # reserved by torch's allocator, and in no tensor
    of_process: int | None  # a container's process cannot find itself in the driver's list
    allowed: int | None  # by `set_per_process_memory_fraction`

    @property
    def outside_allocator(self) -> int:
        return max(self.capacity - self.free - self.allocated - self.fragments, 0)

    @property
    def of_other_processes(self) -> int | None:
        if self.of_process is None:
            return None
        return max(self.capacity - self.free - self.of_process, 0)


class TensorGrowth(NamedTuple):
    first_step: int
    last_step: int
    bytes_a_step: float


def figures_in(message: str) -> ErrorSizes | None:
    def size(before: str, after: str = "") -> int | None:
        match = re.search(before + _SIZE + after, message)
        return round(float(match[1]) * _UNIT_BYTES[match[2]]) if match else None

    sizes = [
        size("Tried to allocate "),
        size("total capac\\w+ of "),
        size("of which ", " is free"),
        size("allocated memory ", " is allocated by PyTorch"),
        size("and ", " is reserved by PyTorch but unallocated"),
    ]
    known = [one for one in sizes if one is not None]
    if len(known) < len(sizes):
        return None
    return ErrorSizes._make([*known, size("this process has "), size("", " allowed;")])


def device_in(message: str) -> str:
    match = re.search(r"\bGPU \d+(?= has a total)", message)
    return match[0] if match else "its GPU"


def settled(readings: list[Reading]) -> list[Reading]:
    """Leaves out the readings of the steps in which training still sets itself up."""
    return readings[_SETTLING_STEPS:]


def growth_in(readings: list[Reading], capacity_bytes: int) -> TensorGrowth | None:
    """Finds a rise that went on step by step, up to the last reading."""
    readings = settled(readings)
    if len(readings) < _LEAST_READINGS:
        return None
    first, last = readings[0], readings[-1]
    rises = [b.allocated_bytes > a.allocated_bytes for a, b in itertools.pairwise(readings)]
    grown = last.allocated_bytes - first.allocated_bytes
    is_steady = sum(rises) >= _LEAST_RISING_PART * len(rises)
    if not is_steady or grown < _LEAST_GROWTH_PART * capacity_bytes or last.step <= first.step:
        return None
    return TensorGrowth(first.step, last.step, grown / (last.step - first.step))
