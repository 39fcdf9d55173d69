"""Ledgers of collectives for jobs that never ran."""

import collections

from distlog.analysis.collectives.ledgers import Ledgers
from distlog.analysis.collectives.rank_calls import RankFacts
from distlog.events.collectives import PAIR, CallSite, Group, Patterns
from distlog.events.job import Ledger, LedgerEntry, RankState
from distlog.events.ranks import encode_ranks
from distlog.store.ring import CALLING, RETURNED, WAITING

DEFAULT = "0"


class MadeUpCalls:
    """Each rank makes its calls a millisecond apart. A line is any text that names a call site."""

    def __init__(self, ranks, backend="gloo", **groups):
        self.facts = {rank: RankFacts() for rank in range(ranks)}
        self.entries = {rank: [] for rank in range(ranks)}
        self._positions = collections.Counter()
        for name, members in {DEFAULT: range(ranks), **groups}.items():
            text = encode_ranks(members)
            for facts in (self.facts[rank] for rank in members):
                group = Group(number=len(facts.groups), name=name, ranks=text, backend=backend)
                facts.add(group, None)

    def call(self, ranks, line, step=0, group=DEFAULT, values=1, returned=True, late_seconds=0):
        for rank in ranks:
            self._positions[rank, group] += 1
            site, position = self._site(rank, line, group), self._positions[rank, group]
            us = 1000 * len(self.entries[rank]) + int(late_seconds * 1e6)
            state = RETURNED if returned else CALLING
            entry = LedgerEntry(site, position, 1, step, us, state, values, -1, [values])
            self.entries[rank].append(entry)
        return self

    def transfer(self, rank, op, peer, step=0, size_bytes=2**24, tag=-1, waits=False, **how):
        """Adds a send or a receive, which blocks unless `how` says otherwise."""
        facts, sender = self.facts[rank], rank if op == "send" else peer
        ranks = encode_ranks([rank, peer])
        known = (g for g in facts.groups.values() if (g.ranks, g.sender) == (ranks, sender))
        about = {"name": DEFAULT, "backend": facts.groups[0].backend, "holds": PAIR}
        new = Group(number=len(facts.groups), ranks=ranks, sender=sender, **about)
        facts.add(group := next(known, new), None)
        site, about = len(facts.sites), {"site": f"{op}_line", "blocking": True} | how
        facts.add(CallSite(number=site, group=group.number, op=op, **about), None)
        self._positions[rank, group.number] += 1
        at, us = self._positions[rank, group.number], 1000 * len(self.entries[rank])
        state = WAITING if waits else RETURNED
        self.entries[rank].append(LedgerEntry(site, at, 1, step, us, state, size_bytes, tag, [1]))
        return self

    def _site(self, rank, line, group):
        facts = self.facts[rank]
        [number] = [one.number for one in facts.groups.values() if one.name == group]
        for site in facts.sites.values():
            if (site.group, site.site) == (number, line):
                return site.number
        about = {"op": "all_reduce", "dtype": "float32", "site": line}
        facts.add(CallSite(number=len(facts.sites), group=number, **about), None)
        return len(facts.sites) - 1

    def record_patterns(self):
        """Adds the event in which each rank lists the steps at which its calls changed."""
        for rank, entries in self.entries.items():
            by_step = collections.defaultdict(collections.Counter)
            for entry in entries:
                by_step[entry.step][entry.site] += 1
            steps = [s for s in range(max(by_step)) if s == 0 or by_step[s] != by_step[s - 1]]
            new = {str(step): list(by_step[step].items()) for step in steps}
            changes = [(step, step) for step in steps]
            self.facts[rank].add(Patterns(serial=0, changes=changes, new=new), None)
        return self

    def states(self, kept=256):
        def state(rank, entries):
            events = len(self.facts[rank].patterns)
            is_whole = len(entries) <= kept
            ledger = Ledger(entries=entries[-kept:], is_whole=is_whole, pattern_events=events)
            return RankState(step=entries[-1].step if entries else None, ledger=ledger)

        return {rank: state(rank, entries) for rank, entries in self.entries.items()}

    def ledgers(self, kept=256):
        return Ledgers(self.facts, self.states(kept))
