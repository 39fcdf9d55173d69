"""Turns each rank's numbers into calls, and sorts those by group and position."""

import collections
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from distlog.events.codec import Payload
from distlog.events.collectives import (
    ANY_SENDER,
    COLLECTIVES,
    CREATION,
    PAIR,
    UNKNOWN_OP,
    CallSite,
    DataEnd,
    FlightEntries,
    FlightEntry,
    Group,
    LoaderEnd,
    Patterns,
    only_enqueues,
)
from distlog.events.job import Ledger, LedgerEntry, RankState
from distlog.events.ranks import name_ranks, parse_ranks
from distlog.store.ring import CALLING, RETURNED

KINDS = (Group, CallSite, Patterns, LoaderEnd, DataEnd, FlightEntries)
_MOST_OF_A_RUN = 256  # calls that C++ issued in a row
_READ_AHEAD_STEPS = 3  # a TorchRec pipeline finds its iterator empty so long before its last step
_parsed_ranks = functools.lru_cache(4096)(parse_ranks)


class Call(NamedTuple):
    position: int
    step: int | None
    made: CallSite
    state: int
    time: float  # on the clock of rank 0's node
    shape: list[int] | None = None  # None where C++ issued it
    values: int = -1
    received: int = -1
    seen: FlightEntry | None = None

    @property
    def op(self) -> str:
        return self.seen.op if self.seen else self.made.op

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
    """What one rank has said about its numbers."""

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


@dataclass
class GroupCalls:
    event: Group  # as one of its ranks recorded it
    ranks: list[int]
    numbers: dict[int, int] = field(default_factory=dict)  # by each rank that has made the group
    issued: dict[int, int] = field(default_factory=dict)  # by each rank for which that is known
    calls: dict[int, dict[int, Call]] = field(default_factory=dict)  # by rank, then by position

    @property
    def is_pair(self) -> bool:
        return self.event.holds == PAIR

    @property
    def is_creation(self) -> bool:
        return self.event.holds == CREATION

    @property
    def enqueues(self) -> bool:
        return not self.is_creation and only_enqueues(self.event.backend)

    @property
    def title(self) -> str:
        if self.is_pair:
            receiver = next((r for r in self.ranks if r != self.event.sender), self.event.sender)
            return f"the sends from rank {self.event.sender} to rank {receiver}"
        if self.event.holds == ANY_SENDER:
            return f"the receives of {name_ranks(self.ranks)} from any rank"
        if self.event.name == "0":
            return "the default group"
        return f"the group of {name_ranks(self.ranks)}"

    def at(self, position: int) -> dict[int, Call]:
        return {rank: calls[position] for rank, calls in self.calls.items() if position in calls}


class Ledgers:
    """Of one attempt. `states` has each rank's last progress record that is known."""

    def __init__(
        self,
        facts: dict[int, RankFacts],
        states: dict[int, RankState],
        clock_offsets: dict[int, float] | None = None,
        aborted: frozenset[int] = frozenset(),
    ) -> None:
        self.facts = facts
        self.stored = {rank: state.ledger for rank, state in states.items() if state.ledger}
        self.steps = {rank: state.step or 0 for rank, state in states.items()}  # the last begun
        self._by_key: dict[object, GroupCalls] = {}
        for rank, ledger in sorted(self.stored.items()):
            if rank in facts:
                offset = (clock_offsets or {}).get(rank, 0.0)
                self._add(rank, states[rank], ledger, offset, rank in aborted)
        self.groups = self._without_pairs_into_any_sender()
        for group in self.groups:
            self._add_ranks_that_lack_it(group)

    @property
    def enqueues(self) -> bool:
        return any(group.enqueues and group.calls for group in self.groups)

    def _add(
        self, rank: int, state: RankState, ledger: Ledger, offset: float, is_aborted: bool
    ) -> None:
        facts = self.facts[rank]
        groups = {number: self._group(event) for number, event in facts.groups.items()}
        positions = state.snapshot.positions if state.snapshot else {}
        for number, group in groups.items():
            group.numbers[rank] = number
            if group.is_creation:
                group.issued[rank] = 1
            elif str(number) in positions or ledger.is_whole:
                group.issued[rank] = positions.get(str(number), 0)

        def enter(entry: LedgerEntry, made: CallSite) -> None:
            _, first, calls, step, us, state, values, received, sizes = entry
            group, last, time = groups[made.group], first + calls - 1, us / 1e6 + offset
            own, when = group.calls.setdefault(rank, {}), None if step < 0 else step
            is_native = made.issuer or made.op == UNKNOWN_OP
            shape = None if is_native else sizes
            for at in range(max(first, last - _MOST_OF_A_RUN + 1), last + 1):
                seen = facts.seen.get((made.group, at)) if is_native else None
                own[at] = Call(at, when, made, state, time, shape, values, received, seen)
            if last >= group.issued.get(rank, 0):
                group.issued[rank] = last

        known = {n: made for n, made in facts.sites.items() if made.group in groups}
        for entry in ledger.entries:
            if entry.site in known:
                enter(entry, known[entry.site])
        # What C++ has issued since Python last looked.
        inside = ledger.inside if ledger.inside and ledger.inside.site in known else None
        step = -1 if state.step is None else state.step
        us = state.snapshot.us if state.snapshot else 0
        for number, group in groups.items():
            last, issued = max(group.calls.get(rank, ()), default=0), group.issued.get(rank, 0)
            if inside and known[inside.site].group == number:
                # A backward pass may hang before it reduces, but gloo aborts only one that does.
                issued = max(issued, inside.position - 1 + max(inside.calls, is_aborted))
                first = max(last + 1, inside.position)
                if issued >= first:
                    entry = inside._replace(position=first, calls=issued - first + 1)
                    enter(entry, known[inside.site])
            elif group.event.holds == COLLECTIVES and issued > last and (last or ledger.is_whole):
                entry = LedgerEntry(0, last + 1, issued - last, step, us, CALLING, -1, -1, [])
                enter(entry, CallSite(number=-1, group=number, op=UNKNOWN_OP))

    def _group(self, event: Group) -> GroupCalls:
        key = event.name, event.ranks, event.backend, event.holds, event.sender, event.generation
        if key not in self._by_key:
            self._by_key[key] = GroupCalls(event, _parsed_ranks(event.ranks))
        return self._by_key[key]

    def _without_pairs_into_any_sender(self) -> list[GroupCalls]:
        """A receive from any rank may have taken any send, so those cannot be counted off."""
        groups = list(self._by_key.values())
        open_to_all = {(g.event.name, g.ranks[0]) for g in groups if g.event.holds == ANY_SENDER}

        def is_blurred(group: GroupCalls) -> bool:
            receivers = set(group.ranks) - {group.event.sender}
            return group.is_pair and any((group.event.name, r) in open_to_all for r in receivers)

        return [group for group in groups if not is_blurred(group)]

    def _add_ranks_that_lack_it(self, group: GroupCalls) -> None:
        """Only those whose record shows that they would have said so."""
        for rank in group.ranks:
            if rank in self.stored and rank not in group.numbers:
                numbers = self.facts[rank].groups if rank in self.facts else {}
                is_all_there = len(numbers) == max(numbers, default=-1) + 1
                if is_all_there and (numbers or not self.stored[rank].entries):
                    group.issued[rank] = 0


def new_facts() -> dict[int, RankFacts]:
    return collections.defaultdict(RankFacts)
