"""Looks on the disk for an attempt's checkpoints, and never waits long for that disk."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from distlog.analysis.record import Record
from distlog.analysis.timing.checkpoints import Transfer
from distlog.analysis.timing.completeness import SavedStep, saved_steps
from distlog.store import disks
from distlog.store.saved_files import Stamp, renamed_to, stamp_of
from distlog.store.saved_steps import FILE_TIME_SLACK_NS

THERE, UNSEEN, GONE, CHANGED = "there", "unseen", "gone", "changed"
_PATIENCE_SECONDS = 1  # for a network disk, out of the ten that the end of a job may take
_LOCAL_PATIENCE_SECONDS = 3  # a local disk does not freeze, but its machine may be very busy


class Sighting(NamedTuple):
    save: Transfer  # with the path that it has now
    state: str


class Remains(NamedTuple):
    """What has become of the saves that were finished after one step."""

    saved: SavedStep
    sightings: list[Sighting]

    def saves(self, *states: str) -> list[Transfer]:
        return [one.save for one in self.sightings if one.state in states]

    @property
    def left(self) -> list[Transfer]:
        return self.saves(THERE, UNSEEN)

    @property
    def has_weights(self) -> bool:
        return self.saved.has_weights(self.left)

    @property
    def is_complete(self) -> bool:
        return self.saved.was_completed and self.has_weights


def remains(
    record: Record, attempt: int, is_spoilt: Callable[[int | None], object] = lambda step: False
) -> list[Remains]:
    """Returns the newest first, and goes back to the last complete one that is not spoilt."""
    hosts = record.manifest.attempt(attempt).hosts
    disk = _Disk(set(hosts.get(socket.gethostname(), ())))
    found: list[Remains] = []
    for saved in reversed(saved_steps(record, attempt)):
        found.append(Remains(saved, disk.look_for(saved.finished)))
        if found[-1].is_complete and not is_spoilt(saved.step):
            break
        disk.written_later |= {save.path for save in saved.saves}
    return found


class _Disk:
    def __init__(self, ranks_of_this_host: set[int]) -> None:
        self.written_later: set[str] = set()
        self._ranks_of_this_host = ranks_of_this_host
        self._began = time.monotonic()

    def look_for(self, saves: list[Transfer]) -> list[Sighting]:
        """What the disk has not answered in time is judged by the record alone."""
        seen: dict[int, Sighting | None] = {}

        def look() -> None:
            for place, save in enumerate(saves):
                with contextlib.suppress(OSError, ValueError):  # a folder may be closed to us
                    seen[place] = self._on_disk(save)

        if saves and (seconds := self._seconds_left(saves[0].path)) > 0:
            thread = threading.Thread(target=look, name="distlog-checkpoints", daemon=True)
            thread.start()
            thread.join(seconds)
        return [seen.get(place) or self._in_record(save) for place, save in enumerate(saves)]

    def _seconds_left(self, path: str) -> float:
        patience = _PATIENCE_SECONDS
        with contextlib.suppress(ValueError):  # a damaged path
            patience = _LOCAL_PATIENCE_SECONDS if disks.is_local(path) else patience
        return self._began + patience - time.monotonic()

    def _in_record(self, save: Transfer) -> Sighting:
        if save.is_gone:
            return Sighting(save, GONE)
        return Sighting(save, CHANGED if save.path in self.written_later else UNSEEN)

    def _on_disk(self, save: Transfer) -> Sighting | None:
        if not os.path.isabs(save.path) or "<" in save.path:  # a URL, or a path that was redacted
            return None
        then = Stamp(save.inode, None if save.is_folder else save.size_bytes, save.modified_ns)
        now = stamp_of(save.path)
        if save.path in self.written_later:
            # A library may replace a file only once the new one is whole. A folder's files are
            # overwritten while its old index still stands.
            is_there = now == then and not save.is_folder
        elif save.modified_ns is None:
            is_there = os.path.exists(save.path)
        else:
            is_there = now is not None and _is_alike(now, then)
        if is_there:
            return Sighting(save, THERE)
        if save.inode and now != then and (path := renamed_to(save.path, then)):
            return Sighting(replace(save, path=path), THERE)
        if save.rank not in self._ranks_of_this_host:
            return None  # the same path may be another disk here
        return Sighting(save, CHANGED if os.path.exists(save.path) else GONE)


def _is_alike(now: Stamp, then: Stamp) -> bool:
    apart_ns = abs((now.modified_ns or 0) - (then.modified_ns or 0))
    return now.size_bytes == then.size_bytes and apart_ns < FILE_TIME_SLACK_NS
