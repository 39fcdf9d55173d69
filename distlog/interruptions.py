"""What a signal handler raises is the job's, though it is raised in whatever code is running.

A timeout by SIGALRM is a TimeoutError, and so an OSError. Every `except` that may run on a job's
thread therefore calls `pass_on` first, and `ignoring` stands in for `contextlib.suppress`.
"""

import functools
import signal
import traceback
from types import FrameType


def pass_on(error: BaseException) -> None:
    """Raises `error` again if a signal handler raised it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_ours = frame.f_globals.get("__name__", "").startswith("distlog.")
        if not is_ours and (_was_given_its_caller(frame) or frame.f_code in _handlers_code()):
            raise error
    if error.__cause__ is not None:  # a library that we called has put its own error around it
        pass_on(error.__cause__)


class ignoring:
    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or not isinstance(error, self._kinds):
            return False
        pass_on(error)
        return True


def _was_given_its_caller(frame: FrameType) -> bool:
    """Spots a handler, even one since replaced: Python passes it the interrupted frame."""
    values = [*frame.f_locals.values()]
    values += [item for value in values if type(value) is tuple for item in value]  # *args
    return frame.f_back is not None and any(value is frame.f_back for value in values)


def _handlers_code() -> list[object]:
    """Lists the installed handlers' code, to spot a handler that has deleted its arguments."""
    found: list[object] = []
    for number in signal.valid_signals():
        handler: object = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if callable(handler):
            functions = (handler, type(handler).__call__)
            found += [function.__code__ for function in functions if hasattr(function, "__code__")]
    return found
