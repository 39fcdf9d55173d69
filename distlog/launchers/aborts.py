"""Finds why native code aborted a rank. It says so only on stderr, which the launcher shares."""

import os
import re
import stat

from distlog.events import last_words
from distlog.interruptions import ignoring

_TAIL_BYTES = 1 << 16
# NCCL's lines name their rank, as "[PG ID 0 ... Rank 3]" or after "[rank3]:".
_RANK = re.compile(r"(?:\bRank |^\[rank)(\d+)\]")
_attempt_began_at = 0


def begin_attempt() -> None:
    """Notes where the console ends, since what it holds so far is about earlier ranks."""
    global _attempt_began_at
    with ignoring(OSError):
        _attempt_began_at = os.fstat(2).st_size


def message_on_console(rank: int) -> str | None:
    """Reads stderr back if it is a file, as under a scheduler, and not a terminal or a pipe."""
    with ignoring(OSError):
        status = os.fstat(2)
        if stat.S_ISREG(status.st_mode):
            with open("/proc/self/fd/2", "rb") as console:
                console.seek(max(status.st_size - _TAIL_BYTES, _attempt_began_at))
                return reason_in(console.read(_TAIL_BYTES).decode(errors="replace"), rank)
    return None


def reason_in(console: str, rank: int) -> str | None:
    """Returns the last reason that names this rank, or else the last that may be its own."""
    lines = console.splitlines()
    of_rank = [line for line in lines if str(rank) in _RANK.findall(line)]
    of_anyone = [line for line in lines if not line.startswith("[rank")]
    return last_words.reason(of_rank) or last_words.reason(of_anyone)
