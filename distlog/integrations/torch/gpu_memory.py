"""The CUDA allocator's figures, which are read on the job's own thread as a step begins.

They need a lock that is held during cudaMalloc and cudaFree, and wait for it with the GIL held.
From the watchdog's thread that would stop the whole process, for as long as the GPU hangs.
"""

import sys
import time

from distlog.events.job import Snapshot
from distlog.recording.guard import guarded
from distlog.recording.recorder import active

_INTERVAL_SECONDS = 2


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
        stats = cuda.memory_stats_as_nested_dict()  # of the current device
        self.allocated = stats["allocated_bytes"]["all"]["current"]
        self.reserved = stats["reserved_bytes"]["all"]["current"]
        if self.reserved and not self.limit:
            self.limit = cuda.get_device_properties(cuda.current_device()).total_memory
