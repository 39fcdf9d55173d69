"""An error inside distlog is recorded, reported once and survived."""

import functools
import re
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from distlog.events.job import InternalError
from distlog.interruptions import ignoring, pass_on
from distlog.recording import recorder
from distlog.recording.notices import say_once

P = ParamSpec("P")
R = TypeVar("R")
_reported: set[str] = set()
_DEVICE_ERROR = re.compile(r"(CUDA|HIP)( driver)? error")
# These are about the call that reports them, and leave the device usable.
_OF_THE_CALL_ITSELF = re.compile(r"out of memory|invalid (argument|configuration)|no kernel image")


def _record(error: InternalError) -> None:
    if recorder.current:
        recorder.current.observe(error)


# A launcher or node process has no recorder, and points this at its own spool.
sink: Callable[[InternalError], None] = _record


def guarded(function: Callable[P, R]) -> Callable[P, R | None]:
    """Makes `function` return None where it would raise."""

    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            survive(error, f"{function.__module__}.{function.__qualname__}")
            return None

    return guard


def survive(error: Exception, where: str) -> None:
    """Call this from an `except` block. It raises again what is the job's own error."""
    pass_on(error)
    if is_device_fault(error):
        raise error
    if where in _reported:
        return
    _reported.add(where)
    with ignoring(Exception):
        summary = f"{type(error).__name__}: {error}"
        sink(InternalError(where=where, error=summary, traceback=traceback.format_exc()))
        place = recorder.current.place if recorder.current else None
        text = f"{where} failed ({summary.splitlines()[0][:200]}). The job is not affected."
        say_once(where, text, place.scratch if place else None)


def is_device_fault(error: BaseException) -> bool:
    """A GPU reports a fault of the job's at whichever call comes next, which may be ours."""
    text = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
    return bool(_DEVICE_ERROR.match(text)) and not _OF_THE_CALL_ITSELF.search(text)
