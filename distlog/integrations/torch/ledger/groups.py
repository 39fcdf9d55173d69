"""Numbers a rank's groups, and keeps its position in each."""

import collections
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from distlog.events.collectives import (
    ANY_SENDER,
    COLLECTIVES,
    CREATION,
    PAIR,
    SPLITS,
    Group,
    only_enqueues,
)
from distlog.events.ranks import encode_ranks
from distlog.interruptions import ignoring

_SHOWN_POSITIONS = 300  # the snapshot has limited room


class Series:
    """The rank's side of a `Group`. It holds no process group, which must be free to end."""

    # The core in C reads these.
    __slots__ = ("__dict__", "enqueues", "event", "issuer", "offset", "position", "sequence")

    def __init__(self, event: Group, ranks: list[int]) -> None:
        self.event, self.ranks = event, ranks
        self.position = 0
        self.enqueues = only_enqueues(event.backend)
        self.device: Any = None
        self.recorder_id: str | None = None  # under which NCCL's Flight Recorder lists it
        self.issuer: int | None = None  # the site that is given the calls that C++ issues now
        self.unknown_site: int | None = None
        self.pairs: dict[tuple[int | None, int], Series] = {}
        self.splits: Series | None = None
        self.is_batching = False  # this pair's call is one of several that start together
        # The backend's own count, which includes what C++ issues. None while it cannot be used.
        self.sequence: Callable[[], int] | None = None
        self.offset = 0
        self._held: list[Callable[[], int] | None] = []

    def issued(self) -> int:
        sequence = self.sequence
        return sequence() - self.offset if sequence else self.position

    @property
    def holds(self) -> int:
        return len(self._held)

    def hold(self) -> None:
        """Sets the backend's count aside for calls that it counts unevenly, as gloo does sends."""
        self._held.append(self.sequence)
        self.sequence = None

    def release(self) -> None:
        if self._held and (sequence := self._held.pop()):
            self.offset = sequence() - self.position
            self.sequence = sequence


class Groups:
    __slots__ = ("__dict__", "by_id")  # for the core in C

    def __init__(self, emit: Callable[[Group], None]) -> None:
        # By the process group's id: its only series, or those for host and for device tensors.
        self.by_id: dict[int, list[Series]] = {}
        self._emit = emit
        self._count = 0
        self._generations = collections.Counter[tuple[str, str, str, str]]()

    def all(self) -> list[Series]:
        return [series for of_group in list(self.by_id.values()) for series in of_group]

    def positions(self) -> dict[str, int]:
        groups = self.all()
        pairs = [pair for series in groups for pair in list(series.pairs.values())]
        splits = [series.splits for series in groups if series.splits]
        shown = (groups + splits + pairs)[:_SHOWN_POSITIONS]
        return {str(series.event.number): series.issued() for series in shown}

    def creation(self, name: str, ranks: list[int]) -> Series:
        return self._first_of(name, ranks, "", CREATION)

    def splits(self, parent: Series) -> Series:
        if not parent.splits:
            event = replace(parent.event, holds=SPLITS, timeout_seconds=None)
            parent.splits = self._numbered(event, parent.ranks)
        return parent.splits

    def add(
        self, group: Any, name: str, ranks: list[int], timeout_seconds: float | None = None
    ) -> list[Series]:
        of_group, description = [], str(group.group_desc)
        axis = description.removeprefix("mesh_") if description.startswith("mesh_") else None
        for backend, sequence in _backends(group).items():
            series = self._first_of(name, ranks, backend, COLLECTIVES, timeout_seconds, axis)
            with ignoring(RuntimeError):  # a backend that does not count
                sequence()
                series.sequence = sequence
            series.recorder_id = _recorder_id(group, backend)
            of_group.append(series)
        self._keep(group, of_group)
        return of_group

    def find(self, group: Any, timeout_seconds: float | None = None) -> list[Series]:
        """Adds a group that was made before distlog was on, or by splitting another."""
        ranks = sys.modules["torch.distributed.distributed_c10d"]._world.pg_group_ranks.get(group)
        if ranks:
            return self.add(group, str(group.group_name), list(ranks), timeout_seconds)
        self._keep(group, [])  # torch does not know who is in it
        return []

    def pair(self, series: Series, sender: int | None, receiver: int) -> Series:
        if not (found := series.pairs.get((sender, receiver))):
            ranks = [receiver] if sender is None else [sender, receiver]
            holds = ANY_SENDER if sender is None else PAIR
            event = replace(series.event, holds=holds, sender=sender, ranks=encode_ranks(ranks))
            found = series.pairs[sender, receiver] = self._numbered(event, ranks)
        return found

    def _keep(self, group: Any, of_group: list[Series]) -> None:
        self.by_id[id(group)] = of_group
        weakref.finalize(group, self.by_id.pop, id(group), None).atexit = False

    def _first_of(
        self,
        name: str,
        ranks: list[int],
        backend: str,
        holds: str,
        timeout_seconds: float | None = None,
        mesh_axis: str | None = None,
    ) -> Series:
        key = name, encode_ranks(ranks), backend, holds
        self._generations[key] += 1
        event = Group(
            number=0,
            name=name,
            ranks=key[1],
            backend=backend,
            holds=holds,
            generation=self._generations[key] - 1,
            timeout_seconds=timeout_seconds,
            mesh_axis=mesh_axis,
        )
        return self._numbered(event, ranks)

    def _numbered(self, event: Group, ranks: list[int]) -> Series:
        event.number, self._count = self._count, self._count + 1
        self._emit(event)
        return Series(event, ranks)


def _recorder_id(group: Any, name: str) -> str | None:
    for device in group._device_types:
        backend = group._get_backend(device)
        if backend.name().lower() == name and hasattr(backend, "uid"):
            return str(backend.uid)
    return None


def _backends(group: Any) -> dict[str, Callable[[], int]]:
    """Returns a reader of each backend's sequence number by name, the host's backend first."""
    held = weakref.ref(group)
    devices = sorted(group._device_types, key=lambda device: device.type != "cpu")
    names = {group._get_backend(device).name().lower(): device for device in devices}
    if len(names) > 1:
        return {name: partial(sequence_number, held, device) for name, device in names.items()}
    return {next(iter(names), None) or str(group.name()).lower(): partial(sequence_number, held)}


def sequence_number(held: weakref.ref[Any], device: Any = None) -> int:
    """Asks the group, or else its backend for this device."""
    if not (group := held()):
        return 0
    owner = group if device is None else group._get_backend(device)
    return owner._get_sequence_number_for_group()
