"""The copier process takes what a launcher's processes wrote locally to DISTLOG_DIR.

It alone waits when that disk is frozen. It outlives the job if it must, and has no console, since
whoever reads the job's output would wait for that to be closed.
"""

import contextlib
import time

from distlog.recording.recorder import claim_staging
from distlog.shutdown import child_process
from distlog.shutdown.child_process import Parent, Request
from distlog.shutdown.deadline import Deadline
from distlog.store import staging

_INTERVAL_SECONDS = 0.6
_LINGER_SECONDS = 600  # after that, the first reader on this node does the rest


def _copy(parent: Parent[Request]) -> str:
    """Returns what went wrong at the end, if anything."""
    place, pid = parent.request.place, parent.request.parent

    def is_job_alive() -> bool:
        return child_process.is_alive(pid) or staging.has_live_ranks(place.staging or "")

    child_process.die_after_job(is_job_alive, _LINGER_SECONDS)
    claim_staging(place)
    if not (copy := staging.copy_of(place.staging or "")):
        return ""
    # With the launcher killed, the node process may yet record how the job ended.
    quiet_until = Deadline.from_now(place.settings.exit_seconds).end
    while not parent.request.deadline:
        changed = False
        with contextlib.suppress(OSError):  # the next round tries again
            changed = copy.update()
        if changed or is_job_alive():
            quiet_until = Deadline.from_now(place.settings.exit_seconds).end
        elif time.monotonic() > quiet_until:
            break
        parent.receive(_INTERVAL_SECONDS)
    try:
        copy.finish()
    except OSError as error:
        return error.strerror or str(error)
    return ""


def main() -> None:
    child_process.serve_until_end(_copy, Request)
