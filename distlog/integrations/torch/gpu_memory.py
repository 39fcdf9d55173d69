"""The CUDA allocator's figures of the GPU on which this rank holds most.

They are read on the job's own thread, as a step begins, since they need a lock that is held during
cudaMalloc and cudaFree, and wait for it with the GIL held. From the watchdog's thread that would
stop the whole process, for as long as the GPU hangs.
"""

import sys
import time

from distlog.events.job import Snapshot
from distlog.recording.guard import guarded
from distlog.recording.recorder import active

_INTERVAL_SECONDS = 2
_ALLOCATORS_WITH_FIGURES = ("native", "cudaMallocAsync")  # one that the job plugs in has none


class GpuMemory:
    def __init__(self) -> None:
        self.allocated: int | None = None
        self.reserved: int | None = None
        self.limit: int | None = None
        self._asked = -float("inf")

    def add_to(self, snapshot: Snapshot) -> None:
        """Gives the latest figures, and asks for newer ones."""
        snapshot.cuda_allocated_bytes, snapshot.cuda_reserved_bytes = self.allocated, self.reserved
        uses_gpu = getattr(sys.modules.get("torch.cuda"), "_initialized", False)
        if uses_gpu and time.monotonic() - self._asked > _INTERVAL_SECONDS:
            self._asked = time.monotonic()
            active().steps.at_next_step = self._read

    @guarded
    def _read(self) -> None:
        cuda = sys.modules["torch.cuda"]
        if cuda.get_allocator_backend() not in _ALLOCATORS_WITH_FIGURES:
            return
        # The current device is GPU 0 in a job that never calls `set_device`. This makes no context.
        by_device = [cuda.memory_stats_as_nested_dict(at) for at in range(cuda.device_count())]
        stats = max(by_device, key=lambda stats: stats["reserved_bytes"]["all"]["current"])
        self.allocated = stats["allocated_bytes"]["all"]["current"]
        self.reserved = stats["reserved_bytes"]["all"]["current"]
        if self.reserved:
            self.limit = cuda.get_device_properties(by_device.index(stats)).total_memory
