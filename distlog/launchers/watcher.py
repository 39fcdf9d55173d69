"""A rank's handle on its watcher process, which stands in for the node process of an agent."""

import os
import time

from distlog.integrations.process import exits
from distlog.node.handle import AWAIT_CODE, STOP
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.shutdown.child_process import ChildProcess

_MAX_STARTS = 10
_STOP_SECONDS = 1.0
_child: ChildProcess | None = None
_owner = _starts = 0


@guarded
def start() -> None:
    global _child, _owner, _starts
    if _owner != os.getpid():
        _child, _owner, _starts = None, os.getpid(), 0
        keep_alive()


def keep_alive() -> None:
    global _child, _starts
    place, is_running = active().place, _child and _child.is_reachable
    if _owner == os.getpid() and place and not is_running and _starts < _MAX_STARTS:
        _starts += 1
        _child = ChildProcess("distlog.node.watcher", place)


@guarded
def stop() -> None:
    """Before the rank ends its record, so that the watcher's last events are in the merge."""
    global _child, _starts
    child, _child, _starts, place = _child, None, _MAX_STARTS, active().place
    if not (child and place and _owner == os.getpid()):
        return
    # The script may have caught the SystemExit, so only the exit code tells.
    if exits.was_called and not place.abilities.sees_exit_codes:
        child.tell(AWAIT_CODE)
    else:
        child.tell(STOP)
        child.wait(time.monotonic() + min(_STOP_SECONDS, place.settings.exit_seconds / 10))


INTEGRATION = Integration.called_by_others("launchers.watcher", "sys")
