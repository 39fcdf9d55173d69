"""A rank's handle on its watcher process, which stands in for the node process of an agent."""

import os
import threading
import time

from distlog.integrations.process import exits
from distlog.node.handle import AWAIT_CODE, STOP
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.shutdown.child_process import ChildProcess

_MAX_STARTS = 10
_STOP_SECONDS = 1.0


class _Handle:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self._child: ChildProcess | None = None
        self._starts = 0
        self._changing = threading.Lock()  # the watchdog's thread also keeps it alive

    def keep_alive(self) -> None:
        if not self._changing.acquire(blocking=False):
            return
        try:
            is_running = self._child and self._child.is_reachable
            if not is_running and self._starts < _MAX_STARTS:
                self._starts += 1
                self._child = ChildProcess("distlog.node.watcher", active().where())
        finally:
            self._changing.release()

    def stop(self) -> None:
        place = active().where()
        patience = min(_STOP_SECONDS, place.settings.exit_seconds / 10)
        self._changing.acquire(timeout=patience)  # for good
        if not self._child:
            return
        # The script may have caught the SystemExit, so only the exit code tells.
        if exits.was_called and not place.abilities.sees_exit_codes:
            self._child.tell(AWAIT_CODE)
        else:
            self._child.tell(STOP)
            self._child.wait(time.monotonic() + patience)


_handle: _Handle | None = None


def _own() -> _Handle | None:
    return _handle if _handle and _handle.owner == os.getpid() else None  # not in a forked child


@guarded
def start() -> None:
    global _handle
    _handle = _own() or _Handle()
    _handle.keep_alive()


def keep_alive() -> None:
    if handle := _own():
        handle.keep_alive()


@guarded
def stop() -> None:
    """Waits a moment for its last events, which belong in the merge and in the copies."""
    global _handle
    if handle := _own():
        _handle = None
        handle.stop()


INTEGRATION = Integration.called_by_others("launchers.watcher", "sys")
