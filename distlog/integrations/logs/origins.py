"""Tells whether text comes from something that has been recorded already.

A logging handler prints its record, and may pass it on to loguru. The call stack shows this without
a wrapper around the handler, which would change the call site that such a bridge reports.
"""

import sys
from types import FrameType
from typing import Any

_DEPTH = 20  # rich's handler prints about a dozen frames below Handler.handle
_replaying: dict[int, Any] = {}


def mark(*functions: Any) -> None:
    """Whatever these functions print or log has been recorded."""
    _replaying.update((id(function.__code__), function.__code__) for function in functions)


def is_replay(frame: FrameType | None) -> bool:
    hook = getattr(sys.excepthook, "__code__", None)
    left = _DEPTH
    while frame is not None and left:
        if id(code := frame.f_code) in _replaying or code is hook:
            return True
        frame, left = frame.f_back, left - 1
    return False
