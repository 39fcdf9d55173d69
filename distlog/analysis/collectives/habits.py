"""Finds where a rank has lately left the order in which it used to make its calls."""

import collections
import itertools
from typing import NamedTuple

from distlog.analysis.collectives.ledgers import Ledgers
from distlog.events.collectives import CallSite

_HABIT = 2  # times that one call has been followed by another, and never by a third


class Departure(NamedTuple):
    usual: CallSite
    instead: CallSite


def departure(ledgers: Ledgers, rank: int) -> Departure | None:
    """Returns the rank's first departure in its last two steps, across all of its groups."""
    sites = ledgers.facts[rank].sites if rank in ledgers.facts else {}
    entries = ledgers.stored[rank].entries if rank in ledgers.stored else []
    followers: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for before, entry in itertools.pairwise(entry for entry in entries if entry.site in sites):
        known = followers[before.site]
        is_recent = entry.step >= ledgers.steps[rank] - 1
        if is_recent and entry.site not in known and len(known) == 1:
            [(usual, times)] = known.items()
            if times >= _HABIT:
                return Departure(sites[usual], sites[entry.site])
        known[entry.site] += 1
    return None
