"""Counts the rank's collectives, and tells whether it waits in one. Any thread may ask.

The counts are the Flight Recorder's. Older versions of torch have none or leave it off, and there
each group's sequence number says how many have begun, though not how many have ended.
"""

import os
import re
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from distlog.events.collectives import FlightEntries, FlightEntry
from distlog.events.job import Collectives
from distlog.integrations.process import other_threads
from distlog.integrations.torch.ledger import book
from distlog.interruptions import ignoring, pass_on
from distlog.recording import threads
from distlog.recording.integration import Integration
from distlog.recording.patching import WRAPPER_FILES
from distlog.recording.recorder import active
from distlog.recording.torch_versions import flight_recorder_dump

_COLLECTIVE_CODE = re.compile(
    r"/(torch/(distributed|autograd|futures|nn/parallel|_ops)|torchrec/distributed)"
)
_BLOCKING = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Byte": "uint8", "Char": "int8"}
_MAX_ENTRIES = 16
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
    groups: list[dict[str, Any]] = []
    for backend in list(_backends):
        listed = _dump(backend, entries=False).get("pg_status", {}).values()
        if listed and all(int(group["last_enqueued_collective"]) <= 0 for group in listed):
            return None  # under TORCH_NCCL_BLOCKING_WAIT, NCCL lists its groups and counts nothing
        groups += listed
    if not groups:
        return None
    return Collectives(
        enqueued=sum(max(int(group["last_enqueued_collective"]), 0) for group in groups),
        completed=sum(max(int(group["last_completed_collective"]), 0) for group in groups),
    )


def look_up_entries() -> str | None:
    """Records what the ledger lacks of the latest calls, and returns the name of the last one.

    It takes about 70 ms. It leaves NCCL out, since listing NCCL's entries queries CUDA events.
    """
    opened = book.process.book
    groups = [series for series in opened.groups.all() if not series.enqueues] if opened else []
    issued = [series.issued() for series in groups]
    entries = _dump("gloo", entries=True).get("entries", []) if "gloo" in _backends else []
    for series, position in zip(groups, issued, strict=True):
        of_group = [one for one in entries if one["process_group"][0] == series.event.name]
        unseen = min(position - series.position, _MAX_ENTRIES, len(of_group))
        if unseen > 0 and series.issued() == position:
            numbered = enumerate(of_group[-unseen:], start=position - unseen + 1)
            found = [_entry(number, entry) for number, entry in numbered]
            active().observe(FlightEntries(group=series.event.number, entries=found))
    return _entry(0, entries[-1]).op if entries and _backends == {"gloo"} else None


def _entry(position: int, entry: dict[str, Any]) -> FlightEntry:
    return FlightEntry(
        position=position,
        op=entry["profiling_name"].removeprefix("gloo:"),
        sizes=entry["input_sizes"][:1],
        dtypes=[_DTYPES.get(name, name.lower()) for name in entry["input_dtypes"][:1]],
    )


def positions() -> dict[str, int]:
    return book.process.book.groups.positions() if book.process.book else {}


def _sequence_numbers() -> Collectives | None:
    begun = []
    if _backends:
        for group in list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map):
            with ignoring(RuntimeError):  # a backend that does not count
                begun.append(group._get_sequence_number_for_group())
    if not any(begun):
        return None
    return Collectives(enqueued=sum(begun), completed=sum(begun), knows_completed=False)


class Watch:
    def __init__(self) -> None:
        self._recorded: Collectives | None = None

    def count(self) -> Collectives | None:
        self._recorded = _recorded_counts()
        return self._recorded or _sequence_numbers()

    def is_waiting(self, frame: FrameType | None) -> bool:
        """Says whether the main thread, at `frame`, is seen to wait. Call `count` first."""
        if not frame:
            return False
        # The counts know neither of the rendezvous nor of gloo's send and recv.
        if frame.f_code.co_filename.endswith(_BLOCKING):
            return True
        if not self._recorded and _uses_device():
            # A wait for the device that has no frame, as in `.item()`, cannot be seen.
            return _is_in_a_call(frame) or _is_synchronizing(frame)
        if not self._recorded:
            return _is_in_a_call(frame) and _main_thread_sleeps()
        if self._recorded.completed >= self._recorded.enqueued:
            return False
        if _uses_device():
            return True  # the host blocks at whichever line syncs next
        # Gloo's threads finish out of order, so `completed` can stay behind with nothing in flight.
        return _is_in_a_call(frame)


def _uses_device() -> bool:
    return "nccl" in _backends and sys.modules["torch"].cuda.is_initialized()


def _is_in_a_call(frame: FrameType) -> bool:
    """Says whether the main thread is in torch's collective code, or in `Work.wait`."""
    if _COLLECTIVE_CODE.search(frame.f_code.co_filename):
        return True
    # `frame` is never one of distlog's wrappers, and only the wrapper shows a `Work.wait`.
    innermost = other_threads.frame_of(threads.training().ident)
    if innermost is None:
        return False
    return innermost.f_code.co_filename in WRAPPER_FILES and innermost.f_code.co_name == "wait"


def _is_synchronizing(frame: FrameType) -> bool:
    return "/torch/cuda/" in frame.f_code.co_filename and frame.f_code.co_name == "synchronize"


def _main_thread_sleeps() -> bool:
    """Tells a backward pass that waits for its peers from one that computes."""
    try:
        status = Path(f"/proc/self/task/{threads.training().native_id}/stat").read_bytes()
    except OSError as error:
        pass_on(error)
        return True
    return status.rpartition(b") ")[2].startswith(b"S")


INTEGRATION = Integration("torch.collectives", {"torch.distributed.distributed_c10d": _attach})
