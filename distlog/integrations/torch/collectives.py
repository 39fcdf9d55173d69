"""Counts the rank's collectives, and tells whether it waits in one. Any thread may ask.

The counts are the Flight Recorder's. Where it is missing, off or not safe to read, each group's
sequence number says how many have begun, though not how many have ended.
"""

import os
import re
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import msgspec

from distlog.events.collectives import FlightEntries, FlightEntry
from distlog.events.job import Collectives
from distlog.integrations.process import other_threads, sleeping
from distlog.integrations.torch.ledger import book
from distlog.integrations.torch.ledger.groups import Series
from distlog.interruptions import ignoring
from distlog.recording import threads
from distlog.recording.integration import Integration
from distlog.recording.patching import WRAPPER_FILES
from distlog.recording.recorder import active
from distlog.recording.torch_versions import flight_recorder_dump, is_recorded_by_hook

_COLLECTIVE_CODE = re.compile(
    r"/(torch/(distributed|autograd|futures|nn/parallel|_ops)|torchrec/distributed)"
)
_BLOCKING = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Byte": "uint8", "Char": "int8"}
_MAX_ENTRIES = 16
_MAX_GROUPS = 100  # the snapshot has limited room
_C10D = "torch.distributed.distributed_c10d"
_backends: set[str] = set()  # the names of gloo and NCCL, as far as any group has had them
_tallies: dict[tuple[str, str], "_Tally"] = {}  # by Flight Recorder and group
# A child forked during a dump would inherit the Flight Recorder's lock, held for ever.
_dumping = threading.RLock()


def _attach(c10d: object) -> None:
    def reset() -> None:
        global _dumping
        _dumping = threading.RLock()
        _backends.clear()
        _tallies.clear()

    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=reset)


def _hold() -> None:
    _dumping.acquire(timeout=2)


def _release() -> None:
    if _dumping._is_owned():  # type: ignore[attr-defined]
        _dumping.release()


def track(default_group: Any) -> None:
    _track(_backends_of(default_group))


def _track(names: Iterable[str]) -> None:
    if not INTEGRATION.is_disabled:
        _backends.update(name for name in names if name.startswith(("gloo", "nccl")))


def _backends_of(group: Any) -> dict[str, Any]:
    backends = [group._get_backend(device) for device in group._device_types]
    return {backend.name(): backend for backend in backends}


def _groups() -> list[Series]:
    return book.process.book.groups.all() if book.process.book else []


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = flight_recorder_dump(backend)
    with _dumping:
        return msgspec.json.decode(dump(entries, False)) if dump else {}


class _Tally:
    """Makes a count that only rises from the number of a group's last call.

    The older NCCL backend numbers sends and receives apart from collectives, so that number jumps
    back and forth. The count is exact for collectives alone, and else a lower bound.
    """

    def __init__(self) -> None:
        self.count = self._last = self._highest = 0

    def see(self, number: int) -> int:
        if number != self._last:
            self.count += max(number - self._highest, 1)
            self._last, self._highest = number, max(number, self._highest)
        return self.count


def _last_numbers(backend: str) -> dict[str, tuple[int, int]]:
    """Returns the numbers of each group's last enqueued and last completed call."""
    found = {
        group: (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for group, status in _dump(backend, entries=False).get("pg_status", {}).items()
    }
    # Under TORCH_NCCL_BLOCKING_WAIT, NCCL lists its groups and counts nothing.
    return found if any(enqueued > 0 for enqueued, _ in found.values()) else {}


def _count() -> Collectives | None:
    _track(series.event.backend for series in _groups())  # the default group may lack NCCL
    numbers: dict[tuple[str, str], tuple[int, int]] = {}
    unrecorded = 0
    with _dumping:
        for name in list(_backends):
            recorder = "" if is_recorded_by_hook(name) else name
            recorded = _last_numbers(name)
            numbers |= {(recorder, group): pair for group, pair in recorded.items()}
            if not recorded:
                unrecorded += _begun(name)
        enqueued = unrecorded
        for key, (last, _) in numbers.items():
            enqueued += _tallies.setdefault(key, _Tally()).see(max(last, 0))
    if not enqueued:
        return None
    # The last call is open whenever the two differ: a receive's number may be the lower one.
    unfinished = sum(abs(last - completed) for last, completed in numbers.values())
    completed = max(enqueued - unfinished, 0)
    counts = Collectives(enqueued=enqueued, completed=completed, knows_completed=not unrecorded)
    # The numbers of a group with sends may be theirs, and not those of its collectives.
    for series in _groups()[:_MAX_GROUPS]:
        pair = numbers.get((series.event.backend, series.recorder_id or ""))
        if pair and not series.pairs:
            counts.unfinished[str(series.event.number)] = max(pair[0], 0) - max(pair[1], 0)
    return counts


def _begun(backend: str) -> int:
    """Adds up the backend's sequence numbers, of all groups."""
    begun = 0
    for group in list(sys.modules[_C10D]._world.pg_map):
        with ignoring(RuntimeError):  # a backend that does not count
            found = _backends_of(group).get(backend)
            begun += found._get_sequence_number_for_group() if found else 0
    return begun


def look_up_entries() -> str | None:
    """Records what the ledger lacks of the latest calls, and returns the name of the last one.

    It takes about 70 ms. It leaves NCCL out, since listing NCCL's entries queries CUDA events.
    """
    groups = [series for series in _groups() if not series.enqueues]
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


def shortest_timeout() -> float | None:
    """Returns the shortest timeout, in seconds, of the groups whose watchdog aborts the rank."""
    timeouts = [series.event.timeout_seconds for series in _groups() if series.enqueues]
    return min(filter(None, timeouts), default=None)


class Watch:
    def __init__(self) -> None:
        self._counts: Collectives | None = None
        self._host_wait = sleeping.HostWait()

    def count(self) -> Collectives | None:
        before, counts = self._counts, _count()
        self._counts = counts
        stands_still = before and counts and before.enqueued == counts.enqueued
        if counts and stands_still and not counts.knows_completed and _uses_device():
            counts.waits_on_host = self._host_wait.is_seen()
        return counts

    def is_waiting(self, frame: FrameType | None) -> bool:
        """Says whether the main thread, at `frame`, is seen to wait. Call `count` first."""
        if not frame:
            return False
        # The counts know neither of the rendezvous nor of gloo's send and recv.
        if frame.f_code.co_filename.endswith(_BLOCKING):
            return True
        counts = self._counts
        if not (counts and counts.knows_completed):
            if _uses_device():
                # A wait for the device that has no frame, as in `.item()`, cannot be seen.
                return _is_in_a_call(frame) or _is_synchronizing(frame)
            return _is_in_a_call(frame) and sleeping.is_asleep()
        if counts.completed >= counts.enqueued:
            return False
        if _uses_device():
            return True  # the host blocks at whichever line syncs next
        # Gloo's threads finish out of order, so `completed` can stay behind with nothing in flight.
        return _is_in_a_call(frame)


def _uses_device() -> bool:
    has_nccl = any(name.startswith("nccl") for name in list(_backends))
    return has_nccl and sys.modules["torch"].cuda.is_initialized()


def _is_in_a_call(frame: FrameType) -> bool:
    """Says whether the main thread is in torch's collective code, or in `Work.wait`."""
    if _COLLECTIVE_CODE.search(frame.f_code.co_filename):
        return True
    if threads.training().ident in book.waiting_threads:
        return True
    # `frame` is never one of distlog's wrappers, and only the wrapper shows a `Work.wait`.
    innermost = other_threads.frame_of(threads.training().ident)
    if innermost is None:
        return False
    return innermost.f_code.co_filename in WRAPPER_FILES and innermost.f_code.co_name == "wait"


def _is_synchronizing(frame: FrameType) -> bool:
    return "/torch/cuda/" in frame.f_code.co_filename and frame.f_code.co_name == "synchronize"


INTEGRATION = Integration("torch.collectives", {_C10D: _attach})
