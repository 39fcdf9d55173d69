"""The CUDA allocator's figures of the GPU on which this rank holds most.

They are read on the job's own thread, as a step begins, since they need a lock that is held during
cudaMalloc and cudaFree, and wait for it with the GIL held. From the watchdog's thread that would
stop the whole process, for as long as the GPU hangs.
"""

import sys
import time
from typing import Any, NamedTuple

from distlog.events.job import Snapshot
from distlog.recording.guard import guarded
from distlog.recording.recorder import active

_INTERVAL_SECONDS = 2
_ALLOCATORS_WITH_FIGURES = ("native", "cudaMallocAsync")  # one that the job plugs in has none


class AllocatorSizes(NamedTuple):
    device: int
    allocated_bytes: int
    peak_bytes: int  # allocated, since the job last reset it
    reserved_bytes: int


def _uses_gpu() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "_initialized", False)


def of_each_gpu() -> list[AllocatorSizes]:
    """Returns none if the job has no allocator with figures. Only its thread may call this."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not _uses_gpu() or cuda.get_allocator_backend() not in _ALLOCATORS_WITH_FIGURES:
        return []
    # The current device is GPU 0 in a job that never calls `set_device`. This makes no context.
    return [_figures(cuda, device) for device in range(cuda.device_count())]


def of_fullest_gpu() -> AllocatorSizes | None:
    return max(of_each_gpu(), key=lambda figures: figures.reserved_bytes, default=None)


def _figures(cuda: Any, device: int) -> AllocatorSizes:
    stats = cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    return AllocatorSizes(device, allocated["current"], allocated["peak"], reserved["current"])


class GpuMemory:
    def __init__(self) -> None:
        self.allocated: int | None = None
        self.reserved: int | None = None
        self.limit: int | None = None
        self._asked = -float("inf")

    def add_to(self, snapshot: Snapshot) -> None:
        """Gives the latest figures, and asks for newer ones."""
        snapshot.cuda_allocated_bytes, snapshot.cuda_reserved_bytes = self.allocated, self.reserved
        if _uses_gpu() and time.monotonic() - self._asked > _INTERVAL_SECONDS:
            self._asked = time.monotonic()
            active().steps.at_next_step.add(self._read)

    @guarded
    def _read(self) -> None:
        if figures := of_fullest_gpu():
            self.allocated, self.reserved = figures.allocated_bytes, figures.reserved_bytes
            if self.reserved:
                properties = sys.modules["torch.cuda"].get_device_properties(figures.device)
                self.limit = properties.total_memory
