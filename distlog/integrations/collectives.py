"""Reads torch's Flight Recorder, which a thread can do while the main thread is stuck."""

import linecache
import os
import re
import sys
import threading
from types import FrameType
from typing import Any

import msgspec

from distlog.events.job import Collectives

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_WAITS_IN = re.compile(r"/(torch/(distributed|autograd|nn/parallel|_ops)|torchrec/distributed)")
_BLOCKING = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_backends: set[str] = set()
# A child forked during a dump would inherit the Flight Recorder's lock, held for ever.
_dumping = threading.RLock()


def install() -> None:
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
    _backends.update(name for name in _DUMPS if name in backend or backend == "undefined")


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, _DUMPS[backend], None)
    with _dumping:
        return msgspec.json.decode(dump(entries, False)) if dump else {}


def counts() -> Collectives | None:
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


def is_waiting(seen: Collectives | None, frame: FrameType | None) -> bool:
    # The counts know neither of the rendezvous nor of gloo's send and recv.
    if frame and frame.f_code.co_filename.endswith(_BLOCKING):
        return True
    if not seen or seen.completed >= seen.enqueued or not frame:
        return False
    if "nccl" in _backends and sys.modules["torch"].cuda.is_initialized():
        return True  # the host blocks at whichever line syncs next
    # Gloo's threads finish out of order, so `completed` can stay behind with nothing in flight.
    file = frame.f_code.co_filename
    return bool(_WAITS_IN.search(file)) or "wait(" in linecache.getline(file, frame.f_lineno or 0)
