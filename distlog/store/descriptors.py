"""Holds a file descriptor safely in a job's process, which may close it and reuse its number."""

import fcntl
import os
import resource

from distlog.interruptions import ignoring

_LOWEST = 512  # distlog's descriptors start here, above the numbers that most jobs use


class Descriptor:
    """Ask `is_ours` before each use. Unlike a file object, it is never closed by being dropped."""

    __slots__ = ("_file", "fd")

    def __init__(self, fd: int) -> None:
        """Takes `fd` over. A high number is the last that the job's own files get."""
        lowest = min(_LOWEST, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        try:
            self.fd: int = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            os.close(fd)
        self._file = file_behind(self.fd)

    @classmethod
    def open(cls, path: str | os.PathLike[str], flags: int) -> "Descriptor":
        return cls(os.open(path, flags | os.O_CREAT, 0o666))

    def is_ours(self) -> bool:
        return self._file is not None and file_behind(self.fd) == self._file

    def switch_to(self, other: "Descriptor") -> None:
        """Keeps the number valid for a thread that is about to write to it."""
        os.dup2(other.fd, self.fd, inheritable=False)
        self._file = other._file
        other.close()

    def close(self) -> None:
        if self.is_ours():
            self._file = None
            os.close(self.fd)


def file_behind(fd: int) -> tuple[int, int] | None:
    with ignoring(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None
