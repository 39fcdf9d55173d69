"""Finds who waits for whom. A rank waits for peers that have not issued a call that it has."""

import collections
import heapq
import itertools
from collections.abc import Collection
from typing import NamedTuple

from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.collectives.rank_calls import Call
from distlog.store.ring import CALLING, WAITING

# No rank can finish one of these before every device of the group has run it.
_NEED_ALL = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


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
    if not deadline:
        return group.issued[rank]
    latest_first = reversed(group.calls.get(rank, {}).values())
    too_late = itertools.takewhile(lambda call: _is_late(call, deadline), latest_first)
    return min((call.position - 1 for call in too_late), default=group.issued[rank])


def _is_late(call: Call, deadline: float) -> bool:
    """DDP's calls get the time at which their pass ends, but a long wait in one has been seen."""
    return call.time > deadline and not call.seen


def in_a_call(ledgers: Ledgers, deadline: float) -> set[int]:
    """Returns the ranks whose last call in a group came before `deadline`, and never returned."""
    last_calls = (
        (rank, next(reversed(calls.values())))
        for group in ledgers.groups
        for rank, calls in group.calls.items()
        if calls
    )
    return {
        rank
        for rank, call in last_calls
        if call.state in (CALLING, WAITING) and not _is_late(call, deadline)
    }


def _waits(group: GroupCalls, rank: int, position: int) -> bool:
    """A receive may be posted long before its send, and a group be made with no peer's help."""
    if group.enqueues or not (group.is_pair or group.is_creation):
        return True
    later = [call for call in group.calls.get(rank, {}).values() if call.position >= position]
    return any(call.state in (CALLING, WAITING) for call in later)


def unfinished_alone(ledgers: Ledgers) -> dict[int, tuple[GroupCalls, Call]]:
    """Returns each rank whose device has not finished a call that all of its peers have."""
    found = {}
    for group in ledgers.groups:
        if len(group.finished) == len(group.ranks) > 1:
            rank, runner_up = heapq.nsmallest(2, group.finished, key=group.finished.__getitem__)
            call = group.calls.get(rank, {}).get(group.finished[rank] + 1)
            if call and call.position <= group.finished[runner_up] and call.op in _NEED_ALL:
                found[rank] = group, call
    return found


def holding_up(waits: list[Wait]) -> list[int]:
    """Returns the ranks that are waited for, and wait for nobody."""
    waiting = {rank for wait in waits for rank in wait.waiting}
    return sorted({rank for wait in waits for rank in wait.missing} - waiting)


def in_a_circle(waits: list[Wait], at_work: Collection[int]) -> list[int]:
    """Returns which ranks of a deadlock to name. The ranks in `at_work` are not blocked."""
    waits_of = collections.defaultdict(list)
    for index, wait in enumerate(waits):
        for rank in wait.waiting:
            waits_of[rank].append(index)
    circle = _circle(waits, waits_of)
    if free := circle.intersection(at_work):
        return sorted(free)
    alike = collections.defaultdict(list)
    for rank in sorted(circle):
        alike[tuple(waits_of[rank])].append(rank)
    most, *others = sorted(alike.values(), key=len, reverse=True) or [[]]
    has_majority = others and len(most) > len(others[0])
    return sorted(circle - set(most) if has_majority else circle)


def _circle(waits: list[Wait], waits_of: dict[int, list[int]]) -> set[int]:
    """Peels off each rank that no remaining rank waits for, and returns the ranks that are left."""
    waited_for = collections.Counter(rank for wait in waits for rank in wait.missing)
    waiters_left = [len(wait.waiting) for wait in waits]
    peeled = [rank for rank in waits_of if not waited_for[rank]]
    while peeled:
        for index in waits_of.get(peeled.pop(), ()):
            waiters_left[index] -= 1
            if not waiters_left[index]:
                waited_for.subtract(waits[index].missing)
                peeled += [rank for rank in waits[index].missing if not waited_for[rank]]
    return {rank for rank, count in waited_for.items() if count}
