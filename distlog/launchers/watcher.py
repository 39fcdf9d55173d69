"""Starts and stops a rank's watcher process, which stands in for the node process of an agent."""

import time

from distlog.integrations.process import exits
from distlog.node.handle import AWAIT_CODE, STOP
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.shutdown.child_process import Request
from distlog.shutdown.supervisor import Supervisor

_watcher: Supervisor | None = None


@guarded
def start() -> None:
    global _watcher
    if not (_watcher and _watcher.is_ours):
        _watcher = Supervisor("distlog.node.watcher")
    keep_alive()


def keep_alive() -> None:
    if (watcher := _watcher) and watcher.is_ours:
        watcher.request = Request(place=active().where())  # the rank may have moved to another run
        watcher.keep_alive()


@guarded
def stop() -> None:
    """Waits a moment for the watcher's last events, which belong in the merge and in the copies."""
    global _watcher
    watcher, _watcher = _watcher, None
    if not (watcher and watcher.is_ours):
        return
    place = active().where()
    # The script may have caught the SystemExit, so only the exit code tells.
    if exits.was_called and not place.abilities.sees_exit_codes:
        watcher.send_last(Request(place=place, subject=AWAIT_CODE))
    else:
        watcher.send_last(Request(place=place, subject=STOP))
        patience = place.settings.exit_seconds / 10
        watcher.result(time.monotonic() + patience, may_go_on=True)


INTEGRATION = Integration.called_by_others("launchers.watcher", "sys")
