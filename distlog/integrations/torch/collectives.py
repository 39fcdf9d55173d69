"""Counts the rank's collectives, and tells whether it waits in one. Any thread may ask.

The counts are the Flight Recorder's. Older versions of torch have none or leave it off, and there
each group's sequence number says how many have begun, though not how many have ended.
"""

import linecache
import os
import re
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from distlog.events.job import Collectives
from distlog.interruptions import ignoring, pass_on
from distlog.recording.integration import Integration
from distlog.recording.torch_versions import flight_recorder_dump

_WAITS_IN = re.compile(r"/(torch/(distributed|autograd|nn/parallel|_ops)|torchrec/distributed)")
_BLOCKING = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_backends: set[str] = set()
# A child forked during a dump would inherit the Flight Recorder's lock, held for ever.
_dumping = threading.RLock()


def _attach(c10d: object) -> None:
    def reset() -> None:
        global _dumping
        _dumping = threading.RLock()
        _backends.clear()

    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=reset)


def _hold() -> None:
    _dumping.acquire(timeout=2)


def _release() -> None:
    if _dumping._is_owned():  # type: ignore[attr-defined]
        _dumping.release()


def track(backend: str) -> None:
    if not INTEGRATION.is_disabled:
        _backends.update(
            name for name in ("gloo", "nccl") if name in backend or backend == "undefined"
        )


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = flight_recorder_dump(backend)
    with _dumping:
        return msgspec.json.decode(dump(entries, False)) if dump else {}


def _recorded_counts() -> Collectives | None:
    dumps = [_dump(backend, entries=False) for backend in list(_backends)]
    groups = [group for dump in dumps for group in dump.get("pg_status", {}).values()]
    if not groups:
        return None
    return Collectives(
        enqueued=sum(max(int(group["last_enqueued_collective"]), 0) for group in groups),
        completed=sum(max(int(group["last_completed_collective"]), 0) for group in groups),
    )


def last_name() -> str | None:
    """Takes about 70 ms. Not for NCCL: listing its entries queries CUDA events."""
    entries = _dump("gloo", entries=True).get("entries") if _backends == {"gloo"} else None
    return entries[-1]["profiling_name"].removeprefix("gloo:") if entries else None


def _sequence_numbers() -> Collectives | None:
    begun = []
    if _backends:
        for group in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map):
            with ignoring(RuntimeError):  # a backend that does not count
                begun.append(group._get_sequence_number_for_group())
    return Collectives(enqueued=sum(begun), completed=sum(begun)) if any(begun) else None


class Watch:
    def __init__(self) -> None:
        self._recorded: Collectives | None = None

    def count(self) -> Collectives | None:
        self._recorded = _recorded_counts()
        return self._recorded or _sequence_numbers()

    def is_waiting(self, frame: FrameType | None) -> bool:
        """For the main thread's `frame`, just after `count`."""
        if not frame:
            return False
        # The counts know neither of the rendezvous nor of gloo's send and recv.
        if frame.f_code.co_filename.endswith(_BLOCKING):
            return True
        if not self._recorded:
            return _could_wait_at(frame) and _main_thread_sleeps()
        if self._recorded.completed >= self._recorded.enqueued:
            return False
        if "nccl" in _backends and sys.modules["torch"].cuda.is_initialized():
            return True  # the host blocks at whichever line syncs next
        # Gloo's threads finish out of order, so `completed` can stay behind with nothing in flight.
        return _could_wait_at(frame)


def _could_wait_at(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return bool(_WAITS_IN.search(file)) or "wait(" in linecache.getline(file, frame.f_lineno or 0)


def _main_thread_sleeps() -> bool:
    """Tells a backward pass that waits for its peers from one that computes."""
    try:
        status = Path(f"/proc/self/task/{threading.main_thread().native_id}/stat").read_bytes()
    except OSError as error:
        pass_on(error)
        return True
    return status.rpartition(b") ")[2].startswith(b"S")


INTEGRATION = Integration("torch.collectives", {"torch.distributed.distributed_c10d": _attach})
