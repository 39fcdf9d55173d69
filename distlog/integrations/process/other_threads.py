"""Reads another thread's stack or exception. No other module may ask the interpreter for them.

Up to Python 3.11, any allocation can start a garbage collection. `sys._current_frames` and
`sys._current_exceptions` allocate while they hold the lock on the list of threads, and freeing a
`threading.local` takes that lock again, so the process hangs for good. `frame.f_back` allocates
too, and a finalizer that runs there lets the other thread leave the frame that is being read.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import chain, compress, starmap, takewhile
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_ONE_CALL = [()]  # with no arguments


def frame_of(thread_id: int | None) -> FrameType | None:
    """Returns the innermost frame. Its callers' frames exist already, so `f_back` is safe."""
    frames: list[FrameType] = []
    innermost = map(methodcaller("get", thread_id), _lazy_call(sys._current_frames))
    callers = map(attrgetter("f_back"), frames)  # each frame that is added gives the next
    _fill_without_collecting(frames, takewhile(bool, chain(innermost, callers)))
    return frames[0] if frames else None


def error_of(thread_id: int | None) -> BaseException | None:
    """Returns the exception that the thread is handling."""
    results: list[dict[Any, Any]] = []
    _fill_without_collecting(results, _lazy_call(sys._current_exceptions))
    found = results[0].get(thread_id)
    return found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12


def _fill_without_collecting(results: list[Any], items: Iterator[Any]) -> None:
    """Adds `items`, which must run no Python code, to `results` while the collector is off.

    Threads take turns only between Python's instructions, and all these steps run inside one
    instruction. So the job never sees the collector off, and no setting that it makes is undone.
    """
    was_on: list[bool] = []
    switch_off = chain(map(was_on.append, _lazy_call(gc.isenabled)), _lazy_call(gc.disable))
    switch_back = starmap(gc.enable, compress(_ONE_CALL, was_on))
    try:
        list(chain(switch_off, map(results.append, items), switch_back))
    finally:
        list(switch_back)  # it is used up, unless an error came first


def _lazy_call(function: Callable[[], T]) -> Iterator[T]:
    return starmap(function, _ONE_CALL)
