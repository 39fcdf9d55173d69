"""Keeps the rank's memory as a series, and says so when it is going to run out.

The watchdog's thread does this. Samples are taken less often as the job gets older.
"""

import time

from distlog.events import growth
from distlog.events.amounts import duration, size
from distlog.events.timing import MemoryNotice, MemoryPoint, MemorySeries
from distlog.integrations.torch import loaders
from distlog.integrations.torch.gpu_memory import GpuMemory
from distlog.recording.integration import Integration
from distlog.recording.memory_limit import Headroom, MemoryLimit, sizes_in
from distlog.recording.notices import say_once
from distlog.recording.recorder import active

_SHORTEST_SECONDS, _LONGEST_SECONDS, _POINTS_A_LIFE = 0.2, 15, 60
_FIRST_EVENT_SECONDS, _EVENT_SECONDS, _POINTS_AN_EVENT = 1, 30, 4
_WORKERS_SHARE = 0.002  # of the time; the kernel walks all their pages to answer
_KEPT_POINTS = 128


class MemorySampler:
    def __init__(self, gpu: GpuMemory) -> None:
        self._gpu, self._limit = gpu, MemoryLimit()
        self._headroom: Headroom | None = None
        self._began: float | None = None
        self._due = self._workers_due = self._flushed = 0.0
        self._workers_bytes = 0
        self._waiting: list[MemoryPoint] = []
        self._kept: list[MemoryPoint] = []
        self._is_rising = False

    def sample(self) -> None:
        now, steps = time.monotonic(), active().steps
        if self._began is None and steps.count:
            self._began = self._due = now
        if now < self._due:
            return
        interval = (now - self._began) / _POINTS_A_LIFE if self._began else _LONGEST_SECONDS / 3
        self._due = now + min(max(interval, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._headroom = self._limit.headroom()
        *without_files, whole = sizes_in("/proc/self/status", "RssAnon", "RssShmem", "VmRSS")
        point = MemoryPoint(
            us=time.time_ns() // 1000,
            step=steps.number,
            host_bytes=sum(without_files) or whole,  # a sandbox's kernel may not tell them apart
            workers_bytes=self._of_workers(now),
            available_bytes=self._headroom.available_bytes,
            cuda_allocated_bytes=self._gpu.allocated,
            cuda_reserved_bytes=self._gpu.reserved,
        )
        self._waiting.append(point)
        self._keep(point)
        waited = now - self._flushed
        is_full = len(self._waiting) >= _POINTS_AN_EVENT and waited > _FIRST_EVENT_SECONDS
        if is_full or waited > _EVENT_SECONDS:
            self.flush()
            self._notice()

    def flush(self) -> None:
        points, self._waiting, self._flushed = self._waiting, [], time.monotonic()
        if points and (room := self._headroom):
            series = MemorySeries(
                points=points,
                limit_bytes=room.limit_bytes,
                limited_by=room.limited_by,
                cuda_limit_bytes=self._gpu.limit,
            )
            active().observe(series)

    def _of_workers(self, now: float) -> int:
        """A forked worker's pages are the rank's until it writes to them."""
        if now >= self._workers_due:
            began = time.thread_time()
            files = (f"/proc/{pid}/smaps_rollup" for pid in loaders.worker_pids())
            self._workers_bytes = sum(sizes_in(file, "Private_Dirty")[0] for file in files)
            self._workers_due = now + min(
                (time.thread_time() - began) / _WORKERS_SHARE, _EVENT_SECONDS
            )
        return self._workers_bytes

    def _keep(self, point: MemoryPoint) -> None:
        if len(self._kept) == _KEPT_POINTS:  # the older half is thinned
            self._kept[: _KEPT_POINTS // 2] = self._kept[: _KEPT_POINTS // 2 : 2]
        self._kept.append(point)

    def _notice(self) -> None:
        found = list(growth.growths(self._kept))
        if self._is_rising and not found:
            self._is_rising = False
            self._tell("'s memory is no longer rising.")
        if self._is_rising:
            return
        for one in found:
            if (left := one.left_bytes(self._gpu.limit)) is None:
                continue
            seconds_left = left / one.bytes_a_second
            if one.is_alarming_live(seconds_left):
                self._is_rising = True
                self._tell(
                    f"'s {growth.NAMES[one.kind]} has risen by {size(one.bytes_a_second)} a second"
                    f" since step {one.first.step}. At that rate, memory runs out in"
                    f" {duration(seconds_left)}."
                )
                return

    def _tell(self, text: str) -> None:
        if place := active().place:
            notice = MemoryNotice(is_rising=self._is_rising, text=f"rank {place.rank}{text}")
            active().observe(notice)
            if not place.is_watched:
                say_once(f"memory {self._is_rising}", notice.console_text, place.scratch)


INTEGRATION = Integration.called_by_others("process.memory", "threading")
