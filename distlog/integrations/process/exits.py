"""Records where a rank calls sys.exit or os._exit with an error code.

`except Exception: sys.exit(1)` hides the error, and makes victims look like the culprit.
"""

import os
import sys
import threading
from typing import Any

from distlog.events.job import ExitCall
from distlog.integrations.logs import console
from distlog.integrations.process import exceptions, stacks
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.place import RANK
from distlog.recording.recorder import active


def _attach(sys: Any) -> None:
    wrap(sys, "exit", before(_before_sys_exit))
    wrap(os, "_exit", before(_before_os_exit))


def _before_sys_exit(status: object = None, *args: Any, **kwargs: Any) -> None:
    if threading.get_ident() == threading.main_thread().ident:  # elsewhere it ends only the thread
        _record("sys.exit", status)


def _before_os_exit(status: object = None, *args: Any, **kwargs: Any) -> None:
    console.flush()
    _record("os._exit", status)


def _record(function: str, status: object) -> None:
    place = active().place
    succeeded = status is None or (isinstance(status, int) and status == 0)
    if not place or place.role != RANK or succeeded or exceptions.has_recorded_uncaught():
        return
    stack = stacks.of_frame(sys._getframe())
    if "multiprocessing/popen_fork.py" not in "".join(stack[-1:]):  # how any forked rank ends
        exceptions.record(sys.exc_info()[1], "exiting")
        active().emit(ExitCall(function=function, stack=stack))


INTEGRATION = Integration("process.exits", {"sys": _attach})
