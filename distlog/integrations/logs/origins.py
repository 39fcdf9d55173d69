"""Tells whether text comes from something that has been recorded already.

A logging handler prints its record, and may pass it on to loguru. The call stack shows this without
a wrapper around the handler, which would change the call site that such a bridge reports.
"""

import sys
from types import FrameType
from typing import Any

from distlog.recording.hot import compiled

_DEPTH = 20  # rich's handler prints about a dozen frames below Handler.handle
_replaying: dict[int, Any] = {}


def mark(*functions: Any) -> None:
    """Whatever these functions print or log has been recorded."""
    _replaying.update((id(function.__code__), function.__code__) for function in functions)


def is_replay(frame: FrameType | None) -> bool:
    hook = getattr(sys.excepthook, "__code__", None)
    if compiled.extension:
        return compiled.extension.has_caller(frame, _replaying, hook, _DEPTH)
    return has_caller(frame, _replaying, hook, _DEPTH)


def has_caller(frame: FrameType | None, codes: dict[int, Any], hook: object, left: int) -> bool:
    """Looks for one of the `codes`, which are given by their ids, or for the `hook`."""
    while frame is not None and left:
        if id(code := frame.f_code) in codes or code is hook:
            return True
        frame, left = frame.f_back, left - 1
    return False
