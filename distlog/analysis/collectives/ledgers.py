"""Lays the ranks' calls side by side, by group and position."""

import collections
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from distlog.analysis.collectives.rank_calls import Call, RankCalls, RankFacts
from distlog.events.collectives import ANY_SENDER, CREATION, PAIR, SPLITS, Group, only_enqueues
from distlog.events.job import Ledger, RankState
from distlog.events.ranks import name_ranks, parse_ranks
from distlog.store import ledger_copies

_parsed_ranks = functools.lru_cache(4096)(parse_ranks)


@dataclass(slots=True)
class GroupCalls:
    """The calls of one group's ranks. Ranks that have the same calls share one dict of them."""

    event: Group  # as one of its ranks recorded it
    ranks: list[int]
    numbers: dict[int, int] = field(default_factory=dict)  # by each rank that has made the group
    issued: dict[int, int] = field(default_factory=dict)  # by each rank for which that is known
    finished: dict[int, int] = field(default_factory=dict)  # on the device, where that is known
    calls: dict[int, dict[int, Call]] = field(default_factory=dict)  # by rank, then by position

    @property
    def is_pair(self) -> bool:
        return self.event.holds == PAIR

    @property
    def is_creation(self) -> bool:
        return self.event.holds in (CREATION, SPLITS)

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
        group = f"the group of {name_ranks(self.ranks)}"
        if self.event.name == "0":
            group = "the default group"
        elif self.event.mesh_axis:
            group = f"the mesh's group `{self.event.mesh_axis}` of {name_ranks(self.ranks)}"
        return f"the splits of {group}" if self.event.holds == SPLITS else group

    def at(self, position: int) -> dict[int, Call]:
        return {rank: calls[position] for rank, calls in self.calls.items() if position in calls}

    def distinct(self) -> list[tuple[dict[int, Call], int]]:
        """Returns each dict of calls once, with the number of ranks that share it."""
        sharers = collections.Counter(map(id, self.calls.values()))
        by_id = {id(calls): calls for calls in self.calls.values()}
        return [(calls, sharers[key]) for key, calls in by_id.items()]


class Ledgers:
    """The ledgers of one attempt's ranks. Ranks whose records are alike are read once."""

    def __init__(
        self,
        facts: dict[int, RankFacts],
        states: dict[int, RankState],
        clock_offsets: dict[int, float] | None = None,
        reducing: frozenset[int] = frozenset(),
        earlier: Iterable[RankState | None] = (),
    ) -> None:
        """`states` are each rank's last. Their ledgers may be stored in one of the `earlier`.

        A rank of `reducing` that is in DDP's backward pass has issued its first reduction.
        """
        self.facts = facts
        in_full = ledger_copies.by_digest([*earlier, *states.values()])
        self.stored = {
            rank: in_full.get(state.ledger.digest, state.ledger)
            for rank, state in states.items()
            if state.ledger
        }
        self.steps = {rank: state.step or 0 for rank, state in states.items()}  # the last begun
        self.read_as: dict[int, int] = {}  # for each rank, the first one whose record is alike
        self._by_key: dict[object, GroupCalls] = {}
        self._by_event: dict[int, GroupCalls] = {}  # by its id, since many ranks share an event
        self._read: dict[str | None, list[tuple[object, int, RankCalls]]] = {}  # by digest
        for rank, ledger in sorted(self.stored.items()):
            if rank in facts:
                offset = (clock_offsets or {}).get(rank, 0.0)
                self._add(rank, self._calls(rank, states[rank], ledger, offset, rank in reducing))
                self._add_finished(rank, states[rank])
        self.groups = self._without_pairs_into_any_sender()
        for group in self.groups:
            self._add_ranks_that_lack_it(group)

    @property
    def enqueues(self) -> bool:
        return any(group.enqueues and group.calls for group in self.groups)

    def _calls(
        self, rank: int, state: RankState, ledger: Ledger, offset: float, has_reduced: bool
    ) -> RankCalls:
        facts = self.facts[rank]
        holds = {number: group.holds for number, group in facts.groups.items()}
        positions = state.snapshot.positions if state.snapshot else {}
        meaning = facts.sites, facts.seen, facts.patterns, holds
        record = meaning, positions, state.step, offset, has_reduced
        with_this_ledger = self._read.setdefault(ledger.digest, [])
        for other_record, other_rank, calls in with_this_ledger:
            if other_record == record:
                self.read_as[rank] = other_rank
                return calls
        calls, self.read_as[rank] = RankCalls(facts, state, ledger, offset, has_reduced), rank
        if ledger.digest:
            with_this_ledger.append((record, rank, calls))
        return calls

    def _add(self, rank: int, calls: RankCalls) -> None:
        for number, event in self.facts[rank].groups.items():
            group = self._by_event.get(id(event)) or self._group(event)
            group.numbers[rank] = number
            if number in calls.issued:
                group.issued[rank] = calls.issued[number]
            if number in calls.calls:
                group.calls[rank] = calls.calls[number]

    def _add_finished(self, rank: int, state: RankState) -> None:
        if not (state.snapshot and state.snapshot.collectives):
            return
        positions, unfinished = state.snapshot.positions, state.snapshot.collectives.unfinished
        for number, event in self.facts[rank].groups.items():
            if str(number) in positions and str(number) in unfinished:
                self._group(event).finished[rank] = positions[str(number)] - unfinished[str(number)]

    def _group(self, event: Group) -> GroupCalls:
        key = event.name, event.ranks, event.backend, event.holds, event.sender, event.generation
        if key not in self._by_key:
            self._by_key[key] = GroupCalls(event, _parsed_ranks(event.ranks))
        group = self._by_event[id(event)] = self._by_key[key]
        return group

    def _without_pairs_into_any_sender(self) -> list[GroupCalls]:
        """A receive from any rank may have taken any send, so those cannot be counted off."""
        groups = list(self._by_key.values())
        open_to_all = {(g.event.name, g.ranks[0]) for g in groups if g.event.holds == ANY_SENDER}

        def is_blurred(group: GroupCalls) -> bool:
            receivers = set(group.ranks) - {group.event.sender}
            return group.is_pair and any((group.event.name, r) in open_to_all for r in receivers)

        return [group for group in groups if not is_blurred(group)] if open_to_all else groups

    def _add_ranks_that_lack_it(self, group: GroupCalls) -> None:
        """Counts no calls for a member that has not made the group, if its record is whole."""
        for rank in itertools.filterfalse(group.numbers.__contains__, group.ranks):
            if rank in self.stored:
                numbers = self.facts[rank].groups if rank in self.facts else {}
                is_all_there = len(numbers) == max(numbers, default=-1) + 1
                if is_all_there and (numbers or not self.stored[rank].entries):
                    group.issued[rank] = 0
