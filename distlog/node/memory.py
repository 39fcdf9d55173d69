"""Samples the workers' memory from outside, so that the last samples outlive a kill."""

import collections
import contextlib
import re
import time
from pathlib import Path

import psutil

from distlog.events.job import Memory, MemorySample

_KEPT = 6
CGROUPS = "/sys/fs/cgroup"


class MemoryWatch:
    def __init__(self, pids: dict[int, int]) -> None:
        self._processes: dict[int, psutil.Process] = {}
        for rank, pid in pids.items():
            with contextlib.suppress(psutil.Error):
                self._processes[rank] = psutil.Process(pid)
        self._samples = {rank: collections.deque[MemorySample]((), _KEPT) for rank in pids}
        self._cgroup = _limiting_cgroup()
        # Only a recent kill tells of this rank's death: the count is the whole host's or cgroup's.
        self._oom_kills = collections.deque([self._count_oom_kills()], _KEPT)

    def __contains__(self, rank: int) -> bool:
        """Whether the rank was alive at the last sample."""
        return rank in self._processes

    def sample(self, ending: bool = False) -> list[Memory]:
        """Returns the last samples of each rank that has ended since the previous call."""
        ended, (limit, available, limited_by) = [], self._headroom()
        self._oom_kills.append(self._count_oom_kills())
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
                kills = self._count_oom_kills() - self._oom_kills[0]
                ended.append(Memory(rank=rank, samples=list(self._samples[rank]), oom_kills=kills))
        return ended

    def _headroom(self) -> tuple[int, int, str]:
        host = psutil.virtual_memory()
        if self._cgroup:
            limit, usage = self._cgroup
            # The kernel drops cached files before it kills anything.
            cached = _field(limit.with_name("memory.stat"), "inactive_file")
            left = _field(limit) - _field(usage) + cached
            if left < host.available:
                return _field(limit), left, "cgroup"
        return host.total, host.available, "host"

    def _count_oom_kills(self) -> int:
        if not self._cgroup:
            return _field(Path("/proc/vmstat"), "oom_kill")
        counters = ("memory.events", "memory.oom_control")
        return sum(_field(self._cgroup[0].with_name(name), "oom_kill") for name in counters)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(path: Path, name: str = "") -> int:
    match = re.search(rf"^{name} ?(\d+)$", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _limiting_cgroup() -> tuple[Path, Path] | None:
    """The files with the limit and the usage of the tightest cgroup, version 2 or 1."""
    found = []
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        files = {
            "": ("memory.max", "memory.current"),
            "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
        }.get(controllers)
        for group in (Path(name), *Path(name).parents) if files else ():
            folder = Path(CGROUPS, controllers, str(group).lstrip("/"))
            if files and 0 < _field(folder / files[0]) < psutil.virtual_memory().total:
                found.append((folder / files[0], folder / files[1]))
    return min(found, key=lambda pair: _field(pair[0]), default=None)
