"""Asks the kernel whether the training thread sleeps, and in which system call."""

import os
import re
import time
from pathlib import Path

from distlog.interruptions import ignoring
from distlog.recording import threads

# These wait for a clock, a file, a socket or a child. CUDA waits for a device in none of them:
# it spins, or uses futex, poll or ioctl.
_X86_64, _AARCH64 = 0, 1
_HOST_CALLS = {
    "read": (0, 63),
    "write": (1, 64),
    "pread": (17, 67),
    "nanosleep": (35, 101),
    "accept4": (288, 242),
    "connect": (42, 203),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "wait4": (61, 260),
    "flock": (73, 32),
    "fsync": (74, 82),
    "clock_nanosleep": (230, 115),
    "openat": (257, 56),
    "newfstatat": (262, 79),
    "pselect6": (270, 72),
}
_COLUMN = {"x86_64": _X86_64, "aarch64": _AARCH64}.get(os.uname().machine)
_NUMBERS = set() if _COLUMN is None else {b"%d" % row[_COLUMN] for row in _HOST_CALLS.values()}
_UNBROKEN_SECONDS = 2  # a loop that polls a device sleeps too, but wakes sooner
_SLEEPS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)


def _read(name: str) -> bytes:
    with ignoring(OSError):
        return Path(f"/proc/self/task/{threads.training().native_id}/{name}").read_bytes()
    return b""


def is_asleep() -> bool:
    """Tells a backward pass that waits for its peers from one that computes."""
    status = _read("stat")
    return not status or status.rpartition(b") ")[2].startswith(b"S")


class HostWait:
    """Tells a wait on the host, such as `time.sleep` or a read, from a wait for a GPU."""

    def __init__(self) -> None:
        self._sleeps: list[bytes] = []  # how often the thread has gone to sleep
        self._since = 0.0

    def is_seen(self) -> bool:
        if _read("syscall").partition(b" ")[0] not in _NUMBERS:
            return False
        sleeps, now = _SLEEPS.findall(_read("status")), time.monotonic()
        if not sleeps or sleeps != self._sleeps:
            self._sleeps, self._since = sleeps, now
        return now - self._since >= _UNBROKEN_SECONDS
