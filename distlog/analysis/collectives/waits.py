"""Who waits for whom. A rank waits for those that have not issued a call that it has."""

import collections
from collections.abc import Collection
from typing import NamedTuple

from distlog.analysis.collectives.ledgers import Call, GroupCalls, Ledgers
from distlog.store.ring import CALLING, WAITING


class Wait(NamedTuple):
    group: GroupCalls
    position: int
    waiting: list[int]
    missing: list[int]

    @property
    def call(self) -> Call | None:
        return next(iter(self.group.at(self.position).values()), None)


def open_waits(ledgers: Ledgers, late: dict[int, float]) -> list[Wait]:
    """`late` has, for some ranks, the time after which their calls came too late to count."""
    waits = []
    for group in ledgers.groups:
        issued = {rank: _issued(group, rank, late.get(rank)) for rank in group.issued}
        lowest = min(issued.values(), default=0)
        ahead = [
            r for r, count in issued.items() if count > lowest and _waits(group, r, lowest + 1)
        ]
        if ahead:
            missing = [rank for rank, count in issued.items() if count == lowest]
            waits.append(Wait(group, lowest + 1, sorted(ahead), sorted(missing)))
    return waits


def _issued(group: GroupCalls, rank: int, deadline: float | None) -> int:
    calls = group.calls.get(rank, {}).values()
    too_late = [call.position - 1 for call in calls if deadline and call.time > deadline]
    return min(too_late, default=group.issued[rank])


def _waits(group: GroupCalls, rank: int, position: int) -> bool:
    """A receive may be posted long before its send, and a group be made with no peer's help."""
    if group.enqueues or not (group.is_pair or group.is_creation):
        return True
    later = [call for call in group.calls.get(rank, {}).values() if call.position >= position]
    return any(call.state in (CALLING, WAITING) for call in later)


def holding_up(waits: list[Wait]) -> list[int]:
    """The ranks that are waited for, and wait for nobody."""
    waiting = {rank for wait in waits for rank in wait.waiting}
    return sorted({rank for wait in waits for rank in wait.missing} - waiting)


def in_a_circle(waits: list[Wait], at_work: Collection[int]) -> list[int]:
    """Of ranks that all wait for each other, those to name. `at_work` are not blocked."""
    circle = {rank for wait in waits for rank in wait.missing}
    while True:  # leaves out those that are waited for only by ranks outside the circle
        inner = {r for wait in waits if circle.intersection(wait.waiting) for r in wait.missing}
        if inner >= circle:
            break
        circle &= inner
    if free := circle.intersection(at_work):
        return sorted(free)
    alike = collections.defaultdict(list)
    for rank in sorted(circle):
        alike[tuple(i for i, wait in enumerate(waits) if rank in wait.waiting)].append(rank)
    most, *others = sorted(alike.values(), key=len, reverse=True) or [[]]
    has_majority = others and len(most) > len(others[0])
    return sorted(circle - set(most) if has_majority else circle)
