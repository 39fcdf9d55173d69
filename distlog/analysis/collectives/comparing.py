"""Finds the first position of a group at which its ranks made different calls."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.collectives.rank_calls import Call
from distlog.events.collectives import UNKNOWN_OP

# How gloo's Flight Recorder may name a call that Python knows by the first name.
_ALSO_KNOWN_AS = {"reduce_scatter": "all_reduce", "monitored_barrier": "barrier"}


class Side(NamedTuple):
    ranks: list[int]
    call: Call  # of the first of them


class Clash(NamedTuple):
    group: GroupCalls
    position: int
    sides: list[Side]  # the largest first
    is_certain: bool  # it is a mismatch even if the job went on to succeed

    @property
    def time(self) -> float:
        """Returns the time from which there were two sides."""
        calls = self.group.at(self.position)
        firsts = sorted(min(calls[rank].time for rank in side.ranks) for side in self.sides)
        return firsts[min(1, len(firsts) - 1)]


def clashes(groups: list[GroupCalls], only_certain: bool) -> Iterator[Clash]:
    """Yields the first clash of each group that has one."""
    fitting = set()  # pairs by their calls, which those between two nodes mostly share
    for group in groups:
        if group.is_pair:
            if (calls := tuple(map(id, group.calls.values()))) in fitting:
                continue
            if not _has_unequal_sizes(group):
                fitting.add(calls)
                continue
        if clash := first_clash(group, only_certain):
            yield clash


def first_clash(group: GroupCalls, only_certain: bool) -> Clash | None:
    if group.is_creation or len(group.calls) < 2:
        return None
    for position in _doubtful_positions(group):
        calls = group.at(position)
        if len(calls) > 1 and (clash := _clash(group, position, calls)):
            clash = clash._replace(is_certain=clash.is_certain and _is_counted_well(group))
            if clash.is_certain or not only_certain:
                return clash
    return None


def _has_unequal_sizes(pair: GroupCalls) -> bool:
    """Rules out most pairs in one pass. A pipeline has two for each of its ranks."""
    calls = (call for of_rank in pair.calls.values() for call in of_rank.values())
    sizes = {(call.position, call.values) for call in calls if call.values >= 0}
    return len(sizes) > len(dict(sizes))


def _doubtful_positions(group: GroupCalls) -> list[int]:
    """Rules out most positions in one pass, since there may be thousands of ranks."""
    kinds, surplus = set(), collections.defaultdict[int, int](int)
    for calls, sharers in group.distinct():
        for position, _, made, _, _, shape, values, received, seen in calls.values():
            size = values if received < 0 else None
            what = made.op, made.dtype, made.root, made.issuer, made.joined, seen and seen.op
            kinds.add((position, what, size, shape is None))
            if received >= 0:
                surplus[position] += (values - received) * sharers
    counts = collections.Counter(position for position, *_ in kinds)
    return sorted(position for position, count in counts.items() if count > 1 or surplus[position])


def _is_counted_well(group: GroupCalls) -> bool:
    """Threads that share a group, and sends from C++, can put a call at a wrong position."""
    in_threads = (call.made.in_thread for calls, _ in group.distinct() for call in calls.values())
    return len(set(group.issued.values())) == 1 and not any(in_threads)


def _clash(group: GroupCalls, position: int, calls: dict[int, Call]) -> Clash | None:
    if group.is_pair:
        return _of_pair(group, position, calls)
    named = {rank: call for rank, call in calls.items() if call.op != UNKNOWN_OP}
    sign = _signer(list(named.values()))
    sides = _sides({rank: (sign(call), call) for rank, call in named.items()})
    if len(sides) > 1:
        is_certain = not any(s.call.is_inferred or s.call.op == "all_to_all" for s in sides)
        return Clash(group, position, sides, is_certain)
    if len(calls) == len(group.ranks) and _is_lopsided(list(calls.values())):
        sizes = {rank: ((call.values, call.received), call) for rank, call in calls.items()}
        return Clash(group, position, _sides(sizes), is_certain=False)
    return None


def _signer(calls: list[Call]) -> Callable[[Call], object]:
    """Returns a function whose result is equal for calls that fit, as far as is known of all."""
    if any(call.made.issuer for call in calls):
        # DDP's sizes are not known, but no call of the user's is meant to meet one of DDP's.
        return lambda call: (call.op, bool(call.is_inferred or call.made.joined))
    if any(call.is_inferred for call in calls):
        return lambda call: _ALSO_KNOWN_AS.get(call.op, call.op)
    if any(call.received >= 0 for call in calls):  # split sizes differ by rank, and may be empty
        usual = next((call.made.dtype for call in calls if call.values), None)
        return lambda call: (call.op, call.made.dtype if call.values else usual)
    return lambda call: (call.op, call.made.dtype, call.values, call.made.root)


def _sides(signed: Mapping[int, tuple[object, Call]]) -> list[Side]:
    alike = collections.defaultdict(list)
    for rank, (signature, _) in sorted(signed.items()):
        alike[signature].append(rank)
    return [Side(r, signed[r[0]][1]) for r in sorted(alike.values(), key=len, reverse=True)]


def _is_lopsided(calls: list[Call]) -> bool:
    """In an all-to-all with split sizes, the ranks together must expect what they send."""
    if any(call.op != "all_to_all" or call.is_inferred for call in calls):
        return False
    expected = sum(call.values if call.received < 0 else call.received for call in calls)
    return expected != sum(call.values for call in calls)


def _of_pair(group: GroupCalls, position: int, calls: dict[int, Call]) -> Clash | None:
    sizes = {rank: (call.values, call) for rank, call in calls.items() if call.values >= 0}
    sides = _sides(sizes)
    return Clash(group, position, sides, is_certain=False) if len(sides) > 1 else None


def at_fault(clash: Clash) -> tuple[list[int], str]:
    """Returns the ranks to name and the reason. With no reason, it names those of all sides."""
    most, *others = clash.sides
    if others and len(most.ranks) > len(others[0].ranks):
        return sorted(rank for side in others for rank in side.ranks), "minority"
    usual = [side for side in clash.sides if _has_made_before(clash.group, side)]
    if len(usual) == 1:
        odd = [side for side in clash.sides if side is not usual[0]]
        return sorted(rank for side in odd for rank in side.ranks), "pattern"
    return sorted(rank for side in clash.sides for rank in side.ranks), ""


def _has_made_before(group: GroupCalls, side: Side) -> bool:
    """Says whether the side's first rank has made this call after the same line before."""
    calls, position = group.calls[side.ranks[0]], side.call.position

    def shape(at: int) -> object:
        call = calls.get(at)
        return call and (call.made.number, call.values, call.received)

    def line(at: int) -> object:
        return at in calls and calls[at].made.number

    before = line(position - 1)
    return any(
        at < position and shape(at) == shape(position) and line(at - 1) == before for at in calls
    )


def ran_out(clash: Clash, ledgers: Ledgers) -> list[int]:
    """Returns the ranks whose iterator had ended at their call, unless all ended at that step."""
    ends = [ledgers.facts[side.ranks[0]].steps_without_data for side in clash.sides]
    done = [side for side, end in zip(clash.sides, ends, strict=True) if side.call.step in end]
    if not done or len(done) == len(ends) or all(done[0].call.step in end for end in ends):
        return []
    return sorted(rank for side in done for rank in side.ranks)
