"""Finds the loop in which the steps are made, from the indentation of its source."""

import functools
import linecache
import re
from types import FrameType

from distlog.events.collectives import Loop
from distlog.integrations.process.stacks import PLUMBING, owner_of

_LOOP = re.compile(r"\s*(async\s+)?(for|while)\b")
_SCOPE = re.compile(r"\s*(async\s+)?(def|class)\b")
_NO_STATEMENT = re.compile(r"\s*([#)\]}]|$)")
_WITHIN_A_BATCH = re.compile(r"accum|micro|chunk", re.IGNORECASE)


def around(frame: FrameType | None) -> Loop | None:
    while frame:
        file = frame.f_code.co_filename
        if owner_of[file] is not PLUMBING and (loop := around_line(file, frame.f_lineno or 0)):
            return loop
        frame = frame.f_back
    return None


@functools.lru_cache(1024)
def around_line(file: str, line: int) -> Loop | None:
    """Parsing the file would repeat its warnings on the job's console."""
    lines = enumerate(linecache.getlines(file), start=1)
    statements = [(number, text) for number, text in lines if not _NO_STATEMENT.match(text)]
    depth = None
    for number, text in reversed([pair for pair in statements if pair[0] <= line]):
        if depth is not None and _indentation(text) >= depth:
            continue
        depth = _indentation(text)
        if _SCOPE.match(text):
            break
        if _LOOP.match(text) and not _WITHIN_A_BATCH.search(text):
            after = (n for n, later in statements if n > line and _indentation(later) <= depth)
            return Loop(file=file, first_line=number, last_line=next(after, 1 << 30) - 1)
    return None


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())
