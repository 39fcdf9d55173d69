"""The copier process: takes what a launcher's processes wrote locally to DISTLOG_DIR.

It alone waits when that disk is frozen. It outlives the job if it must, and has no console, since
whoever reads the job's output would wait for that to be closed.
"""

import contextlib
import os
import queue
import threading
import time

from distlog.recording.recorder import claim_staging
from distlog.shutdown import child_process
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.processes import leave_signals_to_parent
from distlog.store import staging

_INTERVAL_SECONDS = 0.6
_LINGER_SECONDS = 600  # after that, the first reader on this node does the rest


def _give_up_after_job(request: child_process.Request) -> None:
    while _job_is_alive(request):
        time.sleep(1)
    time.sleep(_LINGER_SECONDS)
    os._exit(1)


def _job_is_alive(request: child_process.Request) -> bool:
    return child_process.is_alive(request.parent) or staging.has_live_ranks(
        request.place.staging or ""
    )


def _copy(request: child_process.Request) -> str:
    """Returns what went wrong at the end, if anything."""
    place, commands = request.place, child_process.commands_from_parent()
    threading.Thread(target=_give_up_after_job, args=(request,), daemon=True).start()
    claim_staging(place)
    if not (copy := staging.copy_of(place.staging or "")):
        return ""
    # With the launcher killed, the node process may yet record how the job ended.
    quiet_until = Deadline.from_now(place.settings.exit_seconds).end
    while True:
        changed = False
        with contextlib.suppress(OSError):  # the next round tries again
            changed = copy.update()
        if changed or _job_is_alive(request):
            quiet_until = Deadline.from_now(place.settings.exit_seconds).end
        elif time.monotonic() > quiet_until:
            break
        with contextlib.suppress(queue.Empty):
            commands.get(timeout=_INTERVAL_SECONDS)  # the only one is to finish
            break
    try:
        copy.finish()
    except OSError as error:
        return error.strerror or str(error)
    return ""


def main() -> None:
    leave_signals_to_parent()
    child_process.serve(_copy)
