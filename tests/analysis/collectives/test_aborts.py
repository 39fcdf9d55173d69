"""A launcher may stop a rank inside DDP's backward pass before its reduction was counted."""

import pytest
from made_up import MadeUp
from made_up_ledgers import MadeUpCalls

from distlog.events.collectives import DDP_REDUCTION, CallSite
from distlog.events.job import LedgerEntry
from distlog.store.ring import CALLING

TOO_MUCH = "[enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 21344 vs 4."


@pytest.mark.parametrize(
    ("message", "code"), [(TOO_MUCH, "collective_mismatch"), ("free(): invalid pointer", "killed")]
)
def test_only_an_abort_for_too_much_data_shows_that_the_peers_had_reduced(message, code):
    calls = MadeUpCalls(3).call(range(3), "barrier").call([2], "log_mean", returned=False)
    made, states = MadeUp(3), calls.states()
    for rank, facts in calls.facts.items():
        facts.add(CallSite(number=9, group=0, op="all_reduce", issuer=DDP_REDUCTION), None)
        for event in (*facts.groups.values(), *facts.sites.values()):
            made.add(event, ranks=[rank])
    made.exits(2, -6, states[2], abort_message=message)
    for rank in (0, 1):
        states[rank].ledger.inside = LedgerEntry(9, 2, 0, 0, 2000, CALLING, -1, -1, [])
        made.exits(rank, -15, states[rank])
    assert made.alarms()[0] == (code, [2])
