"""Finds out when and how a process ends that is no child of ours."""

import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from pathlib import Path

from distlog.shutdown.child_process import is_alive

# Linux 6.15 tells the holder of a pidfd how its process ended.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("=Q52xi")  # which parts are given, and the status
_POLL_SECONDS = 0.1


class ProcessEnd:
    """A thread of its own waits, so that the time is right whatever else the watcher is doing."""

    def __init__(self, pid: int) -> None:
        self.has_come = threading.Event()
        self.us = 0
        self.code: int | None = None  # negative for a signal; None if the kernel does not tell
        self._pid, self._pidfd = pid, None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)
        threading.Thread(target=self._wait, daemon=True).start()

    def is_near(self) -> bool:
        """A process gives up its memory first, and may then take long to release a GPU."""
        with contextlib.suppress(OSError):
            return not Path(f"/proc/{self._pid}/cmdline").read_bytes()
        return True

    def _wait(self) -> None:
        if self._pidfd is not None:
            select.select([self._pidfd], [], [])
        while self._pidfd is None and is_alive(self._pid):
            time.sleep(_POLL_SECONDS)
        self.us = time.time_ns() // 1000
        # A zombie shows 0 to a reader that may not look, so only the pidfd can vouch for a 0.
        status = self._status_of_zombie() or self._status_from_pidfd()
        with contextlib.suppress(ValueError):
            self.code = None if status is None else os.waitstatus_to_exitcode(status)
        self.has_come.set()

    def _status_of_zombie(self) -> int | None:
        with contextlib.suppress(OSError, IndexError, ValueError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b") ")[2].split()
            return int(fields[49]) if fields[0] == b"Z" else None
        return None

    def _status_from_pidfd(self) -> int | None:
        if self._pidfd is None:
            return None
        with contextlib.suppress(OSError):
            answer = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0))
            given, status = _INFO.unpack(answer)
            return status if given & _PIDFD_INFO_EXIT else None
        return None
