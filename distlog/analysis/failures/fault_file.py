"""Reads what faulthandler has left of a rank's signal."""

import re
import signal
from pathlib import Path
from typing import NamedTuple

from distlog.interruptions import ignoring

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FATAL = re.compile(r"Fatal Python error: (.*)")
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
_OURS = re.compile(r"<distlog wrapper|.*/distlog/(integrations|launchers|recording|runtime)/")


class Fault(NamedTuple):
    code: int | None  # the exit code that the signal gives
    stack: list[str]
    time: float


def read(path: Path) -> Fault | None:
    with ignoring(OSError):
        if text := path.read_text(errors="replace"):
            frames = _FRAME.findall(text.rpartition("most recent call first")[2])
            own = [frame for frame in reversed(frames) if not _OURS.match(frame[0])]
            stack = [f"{file}:{line} in {name}" for file, line, name in own]
            return Fault(_code(text), stack, path.stat().st_mtime)
    return None


def _code(text: str) -> int | None:
    if not (fatal := _FATAL.search(text)):
        return -int(signal.SIGTERM)  # the only other signal that leaves a stack there
    return -int(_SIGNALS[fatal[1]]) if fatal[1] in _SIGNALS else None
