"""Samples the workers' memory from outside, so that the last samples outlive a kill."""

import collections
import contextlib
import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from distlog.events.job import Memory, MemorySample

_KEPT = 6
CGROUPS, OWN_CGROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"


class _Files(NamedTuple):
    limit: str
    usage: str
    kills: str
    cache: str  # the line of memory.stat that, like the usage, includes the groups below


_VERSION_1 = _Files(
    "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_inactive_file"
)
_VERSION_2 = _Files("memory.max", "memory.current", "memory.events", "inactive_file")


class _Cgroup(NamedTuple):
    folder: Path
    files: _Files

    @property
    def limit(self) -> int:
        """0 for none. Version 1 also tells of a limit on a group that a container cannot see."""
        own = _field(self.folder / self.files.limit)
        above = _field(self.folder / "memory.stat", "hierarchical_memory_limit")
        return min(filter(None, (own, above)), default=0)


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
                ended.append(self._last_samples(rank, self._count_oom_kills()))
        return ended

    def latest(self) -> list[Memory]:
        """Of the ranks that are still alive."""
        return [self._last_samples(rank, self._oom_kills[-1]) for rank in self._processes]

    def _last_samples(self, rank: int, oom_kills: int) -> Memory:
        recent_kills = oom_kills - self._oom_kills[0]
        return Memory(rank=rank, samples=list(self._samples[rank]), oom_kills=recent_kills)

    def _headroom(self) -> tuple[int, int, str]:
        host = psutil.virtual_memory()
        if cgroup := self._cgroup:
            # The kernel drops cached files before it kills anything.
            cached = _field(cgroup.folder / "memory.stat", cgroup.files.cache)
            left = cgroup.limit - _field(cgroup.folder / cgroup.files.usage) + cached
            if left < host.available:
                return cgroup.limit, max(left, 0), "cgroup"
        return host.total, host.available, "host"

    def _count_oom_kills(self) -> int:
        if not self._cgroup:
            return _field(Path("/proc/vmstat"), "oom_kill")
        return _field(self._cgroup.folder / self._cgroup.files.kills, "oom_kill")


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _field(path: Path, name: str = "") -> int:
    match = re.search(rf"^{name} ?(\d+)$", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _limiting_cgroup() -> _Cgroup | None:
    """The tightest one that holds this process. In a container, that is the mounted one itself."""
    found = []
    for line in _text(Path(OWN_CGROUPS)).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        for group in (Path(name), *Path(name).parents):
            folder = Path(CGROUPS, controllers, str(group).lstrip("/"))
            found.append(_Cgroup(folder, _VERSION_1 if controllers else _VERSION_2))
    limiting = [group for group in found if 0 < group.limit < psutil.virtual_memory().total]
    # Of equal limits the outermost, whose usage has that of all the others.
    return min(reversed(limiting), key=lambda group: group.limit, default=None)
