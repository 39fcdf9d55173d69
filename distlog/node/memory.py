"""Samples the workers' memory from outside, so that the last samples outlive a kill."""

import collections
import contextlib
import time

import psutil

from distlog.events.job import Memory, MemorySample
from distlog.recording.memory_limit import MemoryLimit

_KEPT = 6


class MemoryWatch:
    def __init__(self, pids: dict[int, int]) -> None:
        self._processes: dict[int, psutil.Process] = {}
        for rank, pid in pids.items():
            with contextlib.suppress(psutil.Error):
                self._processes[rank] = psutil.Process(pid)
        self._samples = {rank: collections.deque[MemorySample]((), _KEPT) for rank in pids}
        self._limit = MemoryLimit()
        # Only a recent kill tells of this rank's death: the count is the whole host's or cgroup's.
        self._oom_kills = collections.deque([self._limit.count_oom_kills()], _KEPT)

    def __contains__(self, rank: int) -> bool:
        """Returns whether the rank was alive at the last sample."""
        return rank in self._processes

    def sample(self, ending: bool = False) -> list[Memory]:
        """Returns the last samples of each rank that has ended since the previous call."""
        ended, (limit, available, limited_by) = [], self._limit.headroom()
        self._oom_kills.append(self._limit.count_oom_kills())
        for rank, process in list(self._processes.items()):
            rss = 0
            with contextlib.suppress(psutil.Error):
                rss = process.memory_info().rss  # 0 for a zombie
            if rss and not ending:
                self._samples[rank].append(
                    MemorySample(
                        us=time.time_ns() // 1000,
                        rss_bytes=rss,
                        limit_bytes=limit,
                        available_bytes=available,
                        limited_by=limited_by,
                    )
                )
            else:
                del self._processes[rank]
                ended.append(self._last_samples(rank, self._limit.count_oom_kills()))
        return ended

    def latest(self) -> list[Memory]:
        """Returns the last samples of each rank that is still alive."""
        return [self._last_samples(rank, self._oom_kills[-1]) for rank in self._processes]

    def _last_samples(self, rank: int, oom_kills: int) -> Memory:
        recent_kills = oom_kills - self._oom_kills[0]
        return Memory(rank=rank, samples=list(self._samples[rank]), oom_kills=recent_kills)
