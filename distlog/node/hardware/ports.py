"""Reads the InfiniBand ports of the adapters that the ranks have open, from sysfs."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from distlog.events import hardware
from distlog.events.codec import Payload
from distlog.events.hardware import DeviceReport

SYSFS, PROCESSES = Path("/sys/class"), Path("/proc")
_DOWNS = "counters/link_downed"
_ERRORS = (
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "hw_counters/local_ack_timeout_err",
)


class PortReader:
    """`look` asks the adapter's firmware and may hang, so it runs in a `Probe`."""

    def __init__(self, pids: dict[int, int], tell: Callable[[Payload], object]) -> None:
        self._pids, self._tell = pids, tell
        self._users: dict[str, set[int]] = {}  # by adapter; ranks that have died stay
        self._counts: dict[Path, int] = {}
        self._active: set[Path] = set()

    def look(self) -> None:
        for rank, pid in self._pids.items():
            if not any(rank in ranks for ranks in self._users.values()):
                for adapter in _adapters_of(pid):
                    self._users.setdefault(adapter, set()).add(rank)
        for adapter, ranks in self._users.items():
            for port in (SYSFS / "infiniband" / adapter).glob("ports/*"):
                self._look_at(port, f"{adapter}:{port.name}", sorted(ranks))

    def _look_at(self, port: Path, name: str, ranks: list[int]) -> None:
        """A port that was not active at the look before carried nothing of this job's."""
        was_active, state = port in self._active, _read(port / "state")
        if state.endswith(": ACTIVE"):
            self._active.add(port)
        elif state:
            self._active.discard(port)
        added = {counter: self._added(port / counter) for counter in (_DOWNS, *_ERRORS)}
        if not was_active:
            return
        if added[_DOWNS] or port not in self._active:
            self._tell(DeviceReport(device=name, what=hardware.PORT_DOWN, ranks=ranks))
        for counter in filter(added.get, _ERRORS):
            report = DeviceReport(
                device=name,
                what=hardware.PORT_ERRORS,
                number=added[counter],
                text=os.path.basename(counter),
                ranks=ranks,
            )
            self._tell(report)

    def _added(self, counter: Path) -> int:
        if not (text := _read(counter)).isdecimal():  # a virtual function has "N/A"
            return 0
        earlier, self._counts[counter] = self._counts.get(counter, int(text)), int(text)
        return max(int(text) - earlier, 0)


def _adapters_of(pid: int) -> set[str]:
    verbs = {path.name: path for path in (SYSFS / "infiniband_verbs").glob("uverbs*")}
    if not verbs:
        return set()
    opened = set()
    with contextlib.suppress(OSError):  # the rank has ended
        for descriptor in (PROCESSES / str(pid) / "fd").iterdir():
            with contextlib.suppress(OSError):
                opened.add(os.readlink(descriptor))
    used = [path for name, path in verbs.items() if f"/dev/infiniband/{name}" in opened]
    return {_read(path / "ibdev") for path in used} - {""}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
