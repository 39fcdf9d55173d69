"""Asks the kernel how long the training thread and a loader's workers have waited for a CPU."""

import os

from distlog.integrations.torch import loaders
from distlog.interruptions import ignoring
from distlog.recording.integration import Integration, unavailable
from distlog.recording.recorder import active

_THIS_THREAD = "/proc/thread-self/schedstat"
_ASKED_WORKERS = 2  # they take turns at the same work, so a few stand for all
_workers_waited: dict[int, float] = {}  # in seconds, by process, at the last look


def _waited_seconds(path: str = _THIS_THREAD) -> float | None:
    """The file has the nanoseconds on a CPU, those in the queue for one, and the count of turns."""
    with ignoring(OSError, IndexError, ValueError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return int(os.read(descriptor, 100).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return None


def _ask_workers() -> None:
    pids = loaders.worker_pids()[-_ASKED_WORKERS:]
    waited = {pid: _waited_seconds(f"/proc/{pid}/schedstat") or 0 for pid in pids}
    since = [max(seconds - _workers_waited.get(pid, 0), 0) for pid, seconds in waited.items()]
    _workers_waited.clear()
    _workers_waited.update(waited)
    if since:
        active().timeline.tally.workers_cpu_wait += sum(since) / len(since)


def _attach(module: object) -> None:
    def connect() -> None:
        active().timeline.delays.read_cpu_wait = _waited_seconds

    if _waited_seconds() is None:
        unavailable(_THIS_THREAD, "this kernel does not count waits for a CPU")
        return
    connect()
    active().on_fork.append(connect)
    active().on_tick.append(_ask_workers)
    loaders.on_workers_started.append(_ask_workers)  # those of a short pass live through no tick


INTEGRATION = Integration("process.cpu_waits", {"torch": _attach})
