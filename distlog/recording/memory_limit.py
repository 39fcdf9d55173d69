"""How much memory this process's cgroup, or else its host, has left."""

import re
from pathlib import Path
from typing import NamedTuple

from distlog.interruptions import ignoring

CGROUPS, OWN_CGROUPS = "/sys/fs/cgroup", "/proc/self/cgroup"


class Headroom(NamedTuple):
    limit_bytes: int
    available_bytes: int
    limited_by: str  # host or cgroup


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
        of_this_group = _field(self.folder / self.files.limit)
        above = _field(self.folder / "memory.stat", "hierarchical_memory_limit")
        return min(filter(None, (of_this_group, above)), default=0)


class MemoryLimit:
    def __init__(self) -> None:
        self._cgroup = _limiting_cgroup()

    def headroom(self) -> Headroom:
        total, available = sizes_in("/proc/meminfo", "MemTotal", "MemAvailable")
        if cgroup := self._cgroup:
            # The kernel drops cached files before it kills anything.
            cached = _field(cgroup.folder / "memory.stat", cgroup.files.cache)
            limit = cgroup.limit
            left = limit - _field(cgroup.folder / cgroup.files.usage) + cached
            if left < available:
                return Headroom(limit, max(left, 0), "cgroup")
        return Headroom(total, available, "host")

    def count_oom_kills(self) -> int:
        if not self._cgroup:
            return _field(Path("/proc/vmstat"), "oom_kill")
        return _field(self._cgroup.folder / self._cgroup.files.kills, "oom_kill")


def sizes_in(path: str, *names: str) -> list[int]:
    """In bytes, from one of /proc's lists of kB. What it lacks is 0."""
    text = _text(path)
    found = (re.search(rf"^{name}:\s+(\d+) kB", text, re.MULTILINE) for name in names)
    return [int(match[1]) * 1024 if match else 0 for match in found]


def _text(path: Path | str) -> str:
    with ignoring(OSError), open(path, "rb", buffering=0) as file:
        return file.readall().decode(errors="replace")
    return ""


def _field(path: Path, name: str = "") -> int:
    match = re.search(rf"^{name} ?(\d+)$", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _limiting_cgroup() -> _Cgroup | None:
    """The tightest one that holds this process. In a container, that is the mounted one itself."""
    found = []
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        for group in (Path(name), *Path(name).parents):
            folder = Path(CGROUPS, controllers, str(group).lstrip("/"))
            found.append(_Cgroup(folder, _VERSION_1 if controllers else _VERSION_2))
    [total] = sizes_in("/proc/meminfo", "MemTotal")
    limiting = [group for group in found if 0 < group.limit < total]
    # Of equal limits the outermost, whose usage has that of all the others.
    return min(reversed(limiting), key=lambda group: group.limit, default=None)
