"""Reads what faulthandler has left of a rank's signal."""

import contextlib
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

from distlog.store.files import open_regular

_END_BYTES = 256 << 10  # more than a stack, of which faulthandler writes at most 100 frames
_STACK = "most recent call first"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)
_FATAL = re.compile(r"Fatal Python error: (.*)")
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
_OURS = re.compile(
    r"<distlog wrapper|<front, |.*/distlog/(integrations|launchers|recording|runtime)/"
)


class FatalSignal(NamedTuple):
    code: int | None  # the exit code that the signal gives
    stack: list[str]
    time: float


def read(path: Path) -> FatalSignal | None:
    """Returns None where the file tells of no signal."""
    with contextlib.suppress(OSError):
        text = _both_ends(path)
        if _STACK in text or _FATAL.search(text):
            frames = _FRAME.findall(text.rpartition(_STACK)[2])
            of_job = [frame for frame in reversed(frames) if not _OURS.match(frame[0])]
            stack = [f"{file}:{line} in {name}" for file, line, name in of_job]
            return FatalSignal(_code(text), stack, path.stat().st_mtime)
    return None


def _both_ends(path: Path) -> str:
    """Each signal appends a stack, so the last one counts. Damage may have been appended too."""
    with open_regular(path) as file:
        start = file.read(_END_BYTES)
        file.seek(max(os.fstat(file.fileno()).st_size - _END_BYTES, len(start)))
        return (start + file.read(_END_BYTES)).decode(errors="replace")


def _code(text: str) -> int | None:
    if not (fatal := _FATAL.search(text)):
        return -int(signal.SIGTERM)  # the only other signal that leaves a stack there
    return -int(_SIGNALS[fatal[1]]) if fatal[1] in _SIGNALS else None
