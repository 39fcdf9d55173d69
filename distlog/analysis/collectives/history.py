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
    others: list[int]  # empty, if it cannot be told which side is at fault
    more: list[CallSite]  # the calls of that step that only the first of `ranks` made
    fewer: list[CallSite]  # the calls of that step that only `peer` made
    peer: int  # a rank of another side
    offsets: dict[int, int]  # by rank: how many calls it had made by the last step that all ended


class _Divergence(NamedTuple):
    step: int
    calls: dict[int, Counts | None]  # each rank's calls in that step
    usual: int | None  # how many calls each rank made in the last step in which all agreed
    totals: dict[int, int]  # each rank's calls in all the steps that were compared


def find(group: GroupCalls, ledgers: Ledgers) -> Slip | None:
    if group.event.holds != COLLECTIVES or len(group.numbers) < 2:
        return None
    by_record = collections.defaultdict(list)
    for rank, number in group.numbers.items():
        by_record[ledgers.read_as[rank], number].append(rank)
    histories = {ranks[0]: _history(*record, ledgers) for record, ranks in by_record.items()}
    if not all(histories.values()) or _has_joined(group, ledgers):
        return None
    alike: dict[object, list[int]] = collections.defaultdict(list)
    for ranks in by_record.values():
        totals_by_step = tuple((step, _total(made)) for step, made in histories[ranks[0]].items())
        alike[totals_by_step] += ranks
    classes = {ranks[0]: ranks for ranks in alike.values()}
    found = _last_divergence({rank: histories[rank] for rank in classes})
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


def _last_divergence(histories: dict[int, History]) -> _Divergence | None:
    """Finds the last step at which the ranks' totals began to differ, if that was rare."""
    steps = sorted({step for history in histories.values() for step in history})
    now: dict[int, Counts | None] = dict.fromkeys(histories)
    totals = dict.fromkeys(histories, 0)
    before: int | None = None
    began, compared, differing = None, 0, 0
    for step, following in itertools.pairwise(steps):
        now |= {rank: history[step] for rank, history in histories.items() if step in history}
        if None in now.values():
            continue
        counts = {rank: _total(calls) or 0 for rank, calls in now.items()}
        compared += following - step
        if len(set(counts.values())) > 1:
            differing += following - step
            if len(set(totals.values())) == 1:
                began = step, dict(now), before
        else:
            before = next(iter(counts.values()))
        for rank, count in counts.items():
            totals[rank] += count * (following - step)
    is_rare = differing <= max(_FEW_STEPS, compared * _FEW_SHARE) and differing < compared
    has_lasted = len(set(totals.values())) > 1
    return _Divergence(*began, totals) if began and is_rare and has_lasted else None


def share_of_steps(group: GroupCalls, ledgers: Ledgers) -> float | None:
    """Returns the share of one rank's steps that make a call in this group."""
    known = [rank for rank in group.numbers if rank in ledgers.stored]
    history = _history(known[0], group.numbers[known[0]], ledgers) if known else {}
    spans = [(end - step, history[step]) for step, end in itertools.pairwise(sorted(history))]
    steps = sum(length for length, counts in spans if counts is not None)
    return sum(length for length, counts in spans if counts) / steps if steps else None


def _history(rank: int, number: int, ledgers: Ledgers) -> History:
    """Reads the rank's patterns, and its ledger for the latest steps. The last step is None."""
    facts, ledger = ledgers.facts[rank], ledgers.stored[rank]
    in_group = {site for site, made in facts.sites.items() if made.group == number}
    patterns = {
        int(pattern): tuple(pair for pair in calls if pair[0] in in_group)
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
        if entry.site in in_group:
            by_step[entry.step][entry.site] += entry.calls
    history = {step: counts for step, counts in changes if step < min(first, last)}
    for step in sorted({first, *by_step, *(step + 1 for step in by_step)}):
        if first <= step < last:
            history[step] = tuple(by_step[step].items())
    return history | {last: None}


def _has_joined(group: GroupCalls, ledgers: Ledgers) -> bool:
    ranks = {ledgers.read_as[rank] for rank in group.numbers}
    return any(made.joined for rank in ranks for made in ledgers.facts[rank].sites.values())


def _total(counts: Counts | None) -> int | None:
    return None if counts is None else sum(count for _, count in counts)


def _sites(counts: Counts | None, rank: int, ledgers: Ledgers) -> list[CallSite]:
    sites = ledgers.facts[rank].sites
    return [sites[site] for site, count in counts or () for _ in range(count)]


def _lacking(present: list[CallSite], wanted: list[CallSite]) -> list[CallSite]:
    """Returns the calls in `wanted` that `present` does not have."""
    left = collections.Counter((made.op, made.issuer, made.site) for made in present)
    lacking = []
    for made in wanted:
        left[made.op, made.issuer, made.site] -= 1
        if left[made.op, made.issuer, made.site] < 0:
            lacking.append(made)
    return lacking
