"""Records where a rank calls sys.exit or os._exit with an error code.

`except Exception: sys.exit(1)` hides the error, and makes victims look like the culprit.
"""

import os
import sys
import threading
from typing import Any

from distlog.events.job import Exit, ExitCall
from distlog.integrations.logs import console
from distlog.integrations.process import exceptions, stacks, watchdog
from distlog.recording import threads
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.place import RANK
from distlog.recording.recorder import active

was_called = False  # with an error code


def _attach(sys: Any) -> None:
    wrap(sys, "exit", before(_before_sys_exit))
    wrap(os, "_exit", before(_before_os_exit))


def _before_sys_exit(status: object = None, *args: Any, **kwargs: Any) -> None:
    if threading.get_ident() == threads.training().ident:  # elsewhere it ends only the thread
        _record("sys.exit", status)


def _before_os_exit(status: object = None, *args: Any, **kwargs: Any) -> None:
    console.flush()
    watchdog.flush()
    _record("os._exit", status)
    place = active().place
    # With no launcher, this is all that tells the rank's end from a kill.
    if place and place.is_own_launcher and isinstance(status, int) and not _ends_a_fork():
        active().emit(Exit(rank=place.rank or 0, code=status & 0xFF))


def _ends_a_fork() -> bool:
    """As any rank ends that multiprocessing has forked."""
    return "multiprocessing/popen_fork.py" in "".join(stacks.of_frame(sys._getframe())[-1:])


def _record(function: str, status: object) -> None:
    global was_called
    place = active().place
    succeeded = status is None or (isinstance(status, int) and status == 0)
    if not place or place.role != RANK or succeeded or exceptions.has_recorded_uncaught():
        return
    if not _ends_a_fork():
        was_called, stack = True, stacks.of_frame(sys._getframe())
        exceptions.record(sys.exc_info()[1], "exiting")
        active().emit(ExitCall(function=function, stack=stack))


INTEGRATION = Integration("process.exits", {"sys": _attach})
