"""A ledger that a node's ranks have in common is stored and compared once, and loses nothing."""

from types import SimpleNamespace

from made_up import MadeUp
from made_up_ledgers import MadeUpCalls

from distlog.analysis.collectives import folding, reading, waits
from distlog.analysis.collectives.ledgers import Ledgers
from distlog.events.codec import encode
from distlog.events.job import Exit, Pause
from distlog.launchers import reports
from distlog.node import remains
from distlog.store import ring
from distlog.store.ledger_copies import StoredLedgers

RANKS_PER_NODE = 8


def trained(ranks, odd_rank=None, steps=100):
    made = MadeUpCalls(ranks)
    for step in range(steps):
        made.call(range(ranks), "backward", step)
    for rank in range(ranks):
        made.call([rank], "log", steps, values=7 if rank == odd_rank else 1)
    return made


def stored(states):
    nodes = {rank // RANKS_PER_NODE: StoredLedgers() for rank in states}
    exits = (nodes[r // RANKS_PER_NODE].fold(Exit(rank=r, state=s)) for r, s in states.items())
    return {event.rank: event.state for event in exits}


def test_a_node_stores_its_ranks_common_ledger_once():
    states = trained(RANKS_PER_NODE).states()
    assert len(encode([*stored(states).values()])) < 1.3 * len(encode(states[0]))


def test_alike_ranks_are_compared_once_with_the_same_result():
    made = trained(32, odd_rank=13)
    plain, folded = made.ledgers(), Ledgers(made.facts, stored(made.states()))
    assert sorted(sharers for _, sharers in folded.groups[0].distinct()) == [1, 31]
    difference = reading.first_difference(folded, True, set())
    assert (difference.ranks, difference.clash.position) == ([13], 101)
    assert folding.fold(folded, None, None) == folding.fold(plain, None, None)


def test_a_rank_that_made_the_same_call_too_late_keeps_its_time():
    made = trained(3).call([0, 2], "last").call([1], "last", late_seconds=70)
    [wait] = waits.open_waits(Ledgers(made.facts, stored(made.states())), {1: 60.0})
    assert wait.missing == [1]


def test_equal_numbers_that_mean_other_calls_are_told_apart():
    made = trained(3)
    made.facts[2].sites[1].op = "broadcast"
    ledgers = Ledgers(made.facts, stored(made.states()))
    assert reading.first_difference(ledgers, True, set()).ranks == [2]


def test_a_ledger_is_found_in_an_earlier_event_of_a_rank_that_went_on():
    made = trained(3)
    earlier = stored(made.states())
    states = earlier | {0: made.call([0], "next").states()[0]}
    group = Ledgers(made.facts, states, earlier=earlier.values()).groups[0]
    assert group.issued == {0: 102, 1: 101, 2: 101}


def test_a_rank_whose_stored_ledger_was_lost_is_unknown_and_not_behind():
    made = trained(RANKS_PER_NODE + 2, odd_rank=RANKS_PER_NODE)
    states = stored(made.states())
    del states[0]
    assert waits.open_waits(Ledgers(made.facts, states), {}) == []


def test_an_exit_never_refers_to_a_pause_which_may_be_dropped():
    state, node = trained(1).states()[0], StoredLedgers()
    node.fold(Pause(rank=0, idle_seconds=3, responsive=True, state=state))
    assert node.fold(Exit(rank=0, state=state)).state.ledger.entries == state.ledger.entries


def test_a_launcher_stores_one_ledger_for_three_ranks_and_the_fourth_is_named(monkeypatch):
    calls, run = trained(4, odd_rank=2), MadeUp(4)
    exits = {rank: Exit(rank=rank, code=1, state=state) for rank, state in calls.states().items()}
    monkeypatch.setattr(remains, "exit_event", lambda place, rank, code: exits[rank])
    place = SimpleNamespace(spools=run.folder, attempt=0)
    for rank, facts in calls.facts.items():
        for event in (*facts.groups.values(), *facts.sites.values()):
            run.add(event, ranks=[rank])
        run.exits(rank, 1, reports.exit_event(place, rank, 1, False).state)
    assert run.alarms()[0] == ("collective_mismatch", [2])
    spools = b"".join(path.read_bytes() for path in run.folder.glob("*.jsonl"))
    assert spools.count(b'"entries"') == 2


def test_a_busy_group_does_not_push_a_quiet_groups_calls_out_of_what_is_compared():
    made = MadeUpCalls(3, quiet=range(3))
    made.call([0, 2], "log", group="quiet").call([1], "log", group="quiet", values=7)
    for step in range(200):
        made.call(range(3), "backward", step)
    states = made.states()
    for rank, entries in made.entries.items():
        buffer = bytearray(ring.SIZE)
        for serial, (site, position, calls, step, us, state, *sizes, _) in enumerate(entries, 1):
            fields = state, 0, site, calls, position, step, us, *sizes, serial
            ring.PACKERS[0](buffer, serial * ring.SLOT_BYTES, *fields)
        states[rank].ledger = ring.read(bytes(buffer), ring.calls_to_read(131_072))
    assert len(states[0].ledger.entries) + len(states[0].ledger.older) == 17
    clash = reading.first_difference(Ledgers(made.facts, states), True, set()).clash
    assert (clash.group.event.name, clash.sides[-1].ranks) == ("quiet", [1])
