"""Knows what native code prints as it aborts a rank. The launcher and the reader both need it."""

import re

# The first is C++'s, for an uncaught exception. The others are NCCL's from torch 2.15 on.
MARKS = ("what():", "Aborting process on rank ", "CUDA error during ")
_REASON = re.compile(
    r"(?:what\(\):|\] CUDA error during [\w ]+:)\s*(.+)|(Aborting process on rank \d+ due to .+)"
)
_VAGUE = re.compile(r"Aborting process on rank \d+ due to error")  # an earlier line may say which
_TIMED_OUT = re.compile(r"Watchdog caught collective|^Aborting process on rank \d+ due to timeout")


def reason(lines: list[str]) -> str | None:
    """Returns the last reason that these lines give."""
    reasons = [(found[1] or found[2]).strip() for found in map(_REASON.search, lines) if found]
    exact = [one for one in reasons if not _VAGUE.match(one)]
    return (exact or reasons)[-1][:2000] if reasons else None


def is_timeout(reason: str) -> bool:
    """Says whether the rank's own call timed out. NCCL's other reasons have that word too."""
    return bool(_TIMED_OUT.search(reason))
