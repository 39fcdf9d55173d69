"""Turns the numbers in one rank's ledger into calls."""

from dataclasses import dataclass, field
from typing import NamedTuple

from distlog.events.codec import Payload
from distlog.events.collectives import (
    COLLECTIVES,
    CREATION,
    UNKNOWN_OP,
    CallSite,
    DataEnd,
    FlightEntries,
    FlightEntry,
    Group,
    LoaderEnd,
    Patterns,
)
from distlog.events.job import Ledger, LedgerEntry, RankState
from distlog.store.ring import CALLING, RETURNED

KINDS = (Group, CallSite, Patterns, LoaderEnd, DataEnd, FlightEntries)
_MAX_CALLS_IN_A_ROW = 256  # of the calls that C++ issued in a row, only the last so many are kept
_READ_AHEAD_STEPS = 3  # a TorchRec pipeline finds its iterator empty so long before its last step


class Call(NamedTuple):
    position: int
    step: int | None
    made: CallSite
    state: int
    time: float  # on the clock of rank 0's node
    shape: list[int] | None = None  # None where C++ issued it
    values: int = -1
    received: int = -1  # the values that an all-to-all expects, or the tag of a send or receive
    seen: FlightEntry | None = None

    @property
    def op(self) -> str:
        return self.seen.op if self.seen else self.made.op

    @property
    def tag(self) -> int:
        return max(self.received, 0) if self.op in ("send", "recv") else 0

    @property
    def is_inferred(self) -> bool:
        return self.shape is None

    @property
    def has_returned(self) -> bool:
        return self.state == RETURNED

    @property
    def sizes(self) -> list[list[int]] | None:
        if self.shape is None:
            return self.seen.sizes if self.seen else None
        return [self.shape] if self.made.dtype else []

    @property
    def dtypes(self) -> list[str] | None:
        if self.shape is None:
            return self.seen.dtypes if self.seen else None
        return [self.made.dtype] if self.made.dtype else []


@dataclass
class RankFacts:
    """The events that give meaning to the numbers in one rank's ledger."""

    groups: dict[int, Group] = field(default_factory=dict)
    sites: dict[int, CallSite] = field(default_factory=dict)
    patterns: dict[int, Patterns] = field(default_factory=dict)
    steps_without_data: range = range(0)  # the steps at which its latest iterator had ended
    seen: dict[tuple[int, int], FlightEntry] = field(default_factory=dict)

    def add(self, event: Payload, step: int | None) -> None:
        if isinstance(event, Group):
            self.groups[event.number] = event
        elif isinstance(event, CallSite):
            self.sites[event.number] = event
        elif isinstance(event, Patterns):
            self.patterns[event.serial] = event
        elif isinstance(event, LoaderEnd) and step is not None:
            self.steps_without_data = range(step, step + 1)
        elif isinstance(event, DataEnd) and step is not None:
            self.steps_without_data = range(step - _READ_AHEAD_STEPS, step + _READ_AHEAD_STEPS + 1)
        elif isinstance(event, FlightEntries):
            self.seen |= {(event.group, entry.position): entry for entry in event.entries}


class RankCalls:
    """One rank's calls, by the number of their group and then by their position in it."""

    def __init__(
        self, facts: RankFacts, state: RankState, ledger: Ledger, offset: float, has_reduced: bool
    ) -> None:
        """`offset` turns the rank's times into those of rank 0's node."""
        self.calls: dict[int, dict[int, Call]] = {}
        self.issued: dict[int, int] = {}  # how many calls it has issued, where that is known
        self._seen, self._offset = facts.seen, offset
        positions = state.snapshot.positions if state.snapshot else {}
        for number, group in facts.groups.items():
            if group.holds == CREATION:
                self.issued[number] = 1
            elif str(number) in positions or ledger.is_whole:
                self.issued[number] = positions.get(str(number), 0)
        sites = {n: site for n, site in facts.sites.items() if site.group in facts.groups}
        for entry in (*ledger.older, *ledger.entries):
            if entry.site in sites:
                self._enter(entry, sites[entry.site])
        # C++ may have issued more calls since Python last looked.
        inside = ledger.inside
        for number, group in facts.groups.items():
            if inside and inside.site in sites and sites[inside.site].group == number:
                self._enter_unfinished(inside, sites[inside.site], has_reduced)
            elif group.holds == COLLECTIVES and (number in self.calls or ledger.is_whole):
                self._enter_unknown(number, state)

    def _enter(self, entry: LedgerEntry, site: CallSite) -> None:
        _, first, count, step, us, state, values, received, sizes = entry
        calls, last = self.calls.setdefault(site.group, {}), first + count - 1
        when, time = None if step < 0 else step, us / 1e6 + self._offset
        is_native = site.issuer or site.op == UNKNOWN_OP
        shape = None if is_native else sizes
        for at in range(max(first, last - _MAX_CALLS_IN_A_ROW + 1), last + 1):
            seen = self._seen.get((site.group, at)) if is_native else None
            calls[at] = Call(at, when, site, state, time, shape, values, received, seen)
        self.issued[site.group] = max(last, self.issued.get(site.group, 0))

    def _enter_unfinished(self, inside: LedgerEntry, site: CallSite, has_reduced: bool) -> None:
        """Adds the calls of the C++ code that the rank is in, such as DDP's backward pass."""
        # A backward pass may also hang before it reduces.
        at_least = inside.position - 1 + max(inside.calls, has_reduced)
        issued = max(self.issued.get(site.group, 0), at_least)
        first = max(self._last_position(site.group) + 1, inside.position)
        if issued >= first:
            self._enter(inside._replace(position=first, calls=issued - first + 1), site)

    def _enter_unknown(self, number: int, state: RankState) -> None:
        """Adds the calls that only the group's sequence number shows."""
        last, issued = self._last_position(number), self.issued.get(number, 0)
        if issued > last:
            step = -1 if state.step is None else state.step
            us = state.snapshot.us if state.snapshot else 0
            entry = LedgerEntry(0, last + 1, issued - last, step, us, CALLING, -1, -1, [])
            self._enter(entry, CallSite(number=-1, group=number, op=UNKNOWN_OP))

    def _last_position(self, number: int) -> int:
        return max(self.calls.get(number, ()), default=0)
