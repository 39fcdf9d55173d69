"""An error inside distlog is recorded, reported once and survived."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from distlog.events.job import InternalError
from distlog.recording import recorder
from distlog.recording.notices import say_once

P = ParamSpec("P")
R = TypeVar("R")
_reported: set[str] = set()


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
    """Call this from an `except` block. It raises again what a signal handler raised."""
    if _from_signal_handler(error):
        raise error
    if where in _reported:
        return
    _reported.add(where)
    with contextlib.suppress(Exception):
        summary = f"{type(error).__name__}: {error}"
        sink(InternalError(where=where, error=summary, traceback=traceback.format_exc()))
        place = recorder.current.place if recorder.current else None
        text = f"{where} failed ({summary.splitlines()[0][:200]}). The job is not affected."
        say_once(where, text, place.scratch if place else None)


def _from_signal_handler(error: Exception) -> bool:
    """Timeouts and torchrun's shutdown are raised in whatever code is running, ours included.

    Python calls a handler with the interrupted frame, so its frame holds its own caller.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("distlog."):
            continue
        values = [*frame.f_locals.values()]
        values += [item for value in values if type(value) is tuple for item in value]  # *args
        if frame.f_back is not None and any(value is frame.f_back for value in values):
            return True
    return False
