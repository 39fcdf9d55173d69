"""Leaves the rank's Python stack behind at a fatal signal."""

import faulthandler
import os
import signal

from distlog.interruptions import ignoring
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.place import RANK
from distlog.recording.recorder import active
from distlog.store.descriptors import Descriptor
from distlog.store.progress import FAULT_SUFFIX

_file: Descriptor | None = None
_catches_faults = False


def _attach(module: object) -> None:
    active().on_open.append(_leave_stacks_at_signals)
    active().on_tick.append(_reopen_if_closed)


@guarded
def _leave_stacks_at_signals() -> None:
    global _file, _catches_faults
    recorder = active()
    assert recorder.spool and recorder.place
    if recorder.place.role != RANK:
        return
    with ignoring(OSError):
        path = recorder.spool.folder / (recorder.spool.writer.name + FAULT_SUFFIX)
        _file = Descriptor.open(path, os.O_WRONLY | os.O_APPEND)
        # A Python handler would not run during a collective, and so would delay the rank's death.
        # With no launcher, the stack is all that tells of the death, so the signal must be fatal.
        is_fatal = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if is_fatal or recorder.place.abilities.sees_exit_codes:
            faulthandler.register(signal.SIGTERM, _file.fd, all_threads=False, chain=True)
            os.register_at_fork(after_in_child=_restore_sigterm)
        if _catches_faults or not faulthandler.is_enabled():
            _catches_faults = True
            faulthandler.enable(_file.fd, all_threads=False)
            os.register_at_fork(after_in_child=faulthandler.disable)


def _reopen_if_closed() -> None:
    """faulthandler writes to its number, whatever file that has become."""
    if _file and not _file.is_ours():
        _leave_stacks_at_signals()


@guarded
def _restore_sigterm() -> None:
    """Unregistering puts back the handler from before ours, over any that the script has set."""
    faulthandler.unregister(signal.SIGTERM)
    if (handler := signal.getsignal(signal.SIGTERM)) is not None:
        signal.signal(signal.SIGTERM, handler)


INTEGRATION = Integration("process.signals", {"signal": _attach})
