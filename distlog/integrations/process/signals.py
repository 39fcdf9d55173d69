"""Leaves the rank's Python stack behind at a fatal signal."""

import contextlib
import faulthandler
import os
import signal

from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.place import RANK
from distlog.recording.recorder import active
from distlog.store.progress import FAULT_SUFFIX


def _attach(module: object) -> None:
    active().on_open.append(_leave_stacks_at_signals)


@guarded
def _leave_stacks_at_signals() -> None:
    recorder = active()
    assert recorder.spool and recorder.place
    if recorder.place.role != RANK or not recorder.place.abilities.sees_exit_codes:
        return  # only a launcher could tell which signal it was
    with contextlib.suppress(OSError):
        path = recorder.spool.folder / (recorder.spool.writer.name + FAULT_SUFFIX)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        # A Python handler would not run during a collective, and so would delay the rank's death.
        faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=_restore_sigterm)
        if not faulthandler.is_enabled():
            faulthandler.enable(fd, all_threads=False)
            os.register_at_fork(after_in_child=faulthandler.disable)


@guarded
def _restore_sigterm() -> None:
    """Unregistering puts back the handler from before ours, over any that the script has set."""
    faulthandler.unregister(signal.SIGTERM)
    if (handler := signal.getsignal(signal.SIGTERM)) is not None:
        signal.signal(signal.SIGTERM, handler)


INTEGRATION = Integration("process.signals", {"signal": _attach})
