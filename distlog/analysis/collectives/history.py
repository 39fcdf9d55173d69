"""Finds the step since which some ranks have made more or fewer calls than the others.

Calls of one kind fit each other whatever their step, so such ranks go on until much later.
"""

import collections
import itertools
from typing import NamedTuple

from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.events.collectives import COLLECTIVES, CallSite

Counts = tuple[tuple[int, int], ...]  # a step's calls in one group: each site, and how many
History = dict[int, Counts | None]  # by the step from which it holds; None where it is not known
_FEW_STEPS, _FEW_SHARE = 3, 0.25  # ranks that differ more often than this are meant to


class Slip(NamedTuple):
    group: GroupCalls
    step: int
    ranks: list[int]  # at fault
    others: list[int]  # none, if it cannot be told which side is
    more: list[CallSite]  # that the first of `ranks` made in that step, and its peer did not
    fewer: list[CallSite]
    peer: int
    offsets: dict[int, int]  # by rank: how many calls it had made by the last step that all ended


def find(group: GroupCalls, ledgers: Ledgers) -> Slip | None:
    if group.event.holds != COLLECTIVES or len(group.numbers) < 2:
        return None
    histories = {rank: _history(rank, number, ledgers) for rank, number in group.numbers.items()}
    if not all(histories.values()) or _has_joined(group, ledgers):
        return None
    alike = collections.defaultdict(list)
    for rank, history in histories.items():
        alike[tuple((step, _total(counts)) for step, counts in history.items())].append(rank)
    classes = {ranks[0]: ranks for ranks in alike.values()}
    found = _last_parting({rank: histories[rank] for rank in classes})
    if not found:
        return None
    step, made, before, totals = found
    sides: dict[int | None, list[int]] = collections.defaultdict(list)
    for rank, ranks in classes.items():
        sides[_total(made[rank])] += ranks
    most, *rest = sorted(sides.values(), key=len, reverse=True)
    others = most if len(most) > len(rest[0]) else sides.get(before, [])
    blamed = sorted({rank for side in sides.values() for rank in side} - set(others))
    first = next(rank for rank in sorted(classes) if rank in blamed)
    peer = next(
        r for r in (*others, *classes) if r in classes and r not in sides[_total(made[first])]
    )
    mine, theirs = (_sites(made[rank], rank, ledgers) for rank in (first, peer))
    offsets = {rank: totals[known] for known, ranks in classes.items() for rank in ranks}
    more, fewer = _lacking(theirs, mine), _lacking(mine, theirs)
    return Slip(group, step, blamed, sorted(others), more, fewer, peer, offsets)


def _last_parting(
    histories: dict[int, History],
) -> tuple[int, dict[int, Counts | None], int | None, dict[int, int]] | None:
    """The step, the calls in it, how many all had made in a step before, and the final totals."""
    steps = sorted({step for history in histories.values() for step in history})
    now: dict[int, Counts | None] = dict.fromkeys(histories)
    totals = dict.fromkeys(histories, 0)
    before: int | None = None
    parting, compared, differing = None, 0, 0
    for step, following in itertools.pairwise(steps):
        now |= {rank: history[step] for rank, history in histories.items() if step in history}
        if None in now.values():
            continue
        counts = {rank: _total(calls) or 0 for rank, calls in now.items()}
        compared += following - step
        if len(set(counts.values())) > 1:
            differing += following - step
            if len(set(totals.values())) == 1:
                parting = step, dict(now), before
        else:
            before = next(iter(counts.values()))
        for rank, count in counts.items():
            totals[rank] += count * (following - step)
    is_rare = differing <= max(_FEW_STEPS, compared * _FEW_SHARE) and differing < compared
    has_lasted = len(set(totals.values())) > 1
    return (*parting, totals) if parting and is_rare and has_lasted else None


def share_of_steps(group: GroupCalls, ledgers: Ledgers) -> float | None:
    """Of one rank's steps, those that make a call in this group."""
    known = [rank for rank in group.numbers if rank in ledgers.stored]
    history = _history(known[0], group.numbers[known[0]], ledgers) if known else {}
    spans = [(end - step, history[step]) for step, end in itertools.pairwise(sorted(history))]
    steps = sum(length for length, counts in spans if counts is not None)
    return sum(length for length, counts in spans if counts) / steps if steps else None


def _history(rank: int, number: int, ledgers: Ledgers) -> History:
    """From the rank's patterns, and for the latest steps from its ring. It ends with a None."""
    facts, ledger = ledgers.facts[rank], ledgers.stored[rank]
    own = {site for site, made in facts.sites.items() if made.group == number}
    patterns = {
        int(pattern): tuple(pair for pair in calls if pair[0] in own)
        for event in facts.patterns.values()
        for pattern, calls in event.new.items()
    }
    changes: list[tuple[int, Counts | None]] = []
    for serial, event in sorted(facts.patterns.items()):
        changes += [(step, patterns.get(pattern)) for step, pattern in event.changes]
        is_followed = serial + 1 in facts.patterns or serial + 1 == ledger.pattern_events
        if changes and not is_followed:
            changes.append((changes[-1][0] + 1, None))
    entries = [entry for entry in ledger.entries if entry.step >= 0]
    steps = [step for step, _ in changes]
    recent = [entry.step for entry in entries]
    if not recent or steps != sorted(steps) or recent != sorted(recent):  # numbered by the script
        return {}
    first, last = recent[0] + (not ledger.is_whole), ledgers.steps[rank]
    by_step: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for entry in entries:
        if entry.site in own:
            by_step[entry.step][entry.site] += entry.calls
    history = {step: counts for step, counts in changes if step < min(first, last)}
    for step in sorted({first, *by_step, *(step + 1 for step in by_step)}):
        if first <= step < last:
            history[step] = tuple(by_step[step].items())
    return history | {last: None}


def _has_joined(group: GroupCalls, ledgers: Ledgers) -> bool:
    return any(made.joined for r in group.numbers for made in ledgers.facts[r].sites.values())


def _total(counts: Counts | None) -> int | None:
    return None if counts is None else sum(count for _, count in counts)


def _sites(counts: Counts | None, rank: int, ledgers: Ledgers) -> list[CallSite]:
    sites = ledgers.facts[rank].sites
    return [sites[site] for site, count in counts or () for _ in range(count)]


def _lacking(these: list[CallSite], those: list[CallSite]) -> list[CallSite]:
    """Of `those`, the ones that `these` do not have."""
    left = collections.Counter((made.op, made.issuer, made.site) for made in these)
    lacking = []
    for made in those:
        left[made.op, made.issuer, made.site] -= 1
        if left[made.op, made.issuer, made.site] < 0:
            lacking.append(made)
    return lacking
