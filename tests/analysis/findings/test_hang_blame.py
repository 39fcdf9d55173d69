"""A hang is blamed on the rank that has not issued the call, or on nobody if that is not known."""

import pytest
from made_up import START_US, MadeUp, at
from made_up_ledgers import MadeUpCalls
from msgspec.structs import replace

from distlog.analysis.collectives.ledgers import Ledgers
from distlog.analysis.failures.positions import Position
from distlog.analysis.findings.failed import hang_blame
from distlog.events.collectives import FlightEntries, FlightEntry
from distlog.events.job import Collectives, Snapshot

IN_SCRIPT = "train.py:7 in main"
WAITING = Position(3, 3, True, True, 4, None, (IN_SCRIPT,), 60.0)
OUTSIDE = WAITING._replace(waiting=False)
ALL = range(3)


def blame(made, positions, unseen=(), too_late=None):
    """Ranks that `positions` leaves out are waiting."""
    seen = {rank: positions.get(rank, WAITING) for rank in made.facts if rank not in unseen}
    return hang_blame.find(seen, list(unseen), made.ledgers(), None, too_late or {})


def rank_1_behind(backend="gloo"):
    return MadeUpCalls(3, backend).call(ALL, "first").call([0, 2], "second", returned=False)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_rank_that_has_not_issued_the_call_is_named(backend):
    found = blame(rank_1_behind(backend), {1: OUTSIDE})
    assert found.ranks == [1] and "stayed outside" in found.what
    assert "position 2 of the default group, ranks 0,2 issued all_reduce" in found.evidence[0]


@pytest.mark.parametrize(
    ("file", "is_compiling"), [("symbolic_convert", True), ("eval_frame", False)]
)
def test_a_rank_that_compiles_alone_is_named_as_such(file, is_compiling):
    stack = (IN_SCRIPT, f"/env/site-packages/torch/_dynamo/{file}.py:9 in run")
    found = blame(rank_1_behind(), {1: OUTSIDE._replace(stack=stack)})
    assert (found.ranks, "while compiling" in found.what) == ([1], is_compiling)


def test_a_rank_that_does_not_respond_is_called_frozen():
    found = blame(rank_1_behind(), {1: OUTSIDE._replace(responsive=False)})
    assert (found.ranks, found.what) == ([1], "stopped responding")


def test_a_rank_that_is_behind_since_it_waits_for_its_gpu_is_not_named():
    assert blame(rank_1_behind("nccl"), {}).ranks == []


def test_the_words_agree_with_the_number_of_ranks_that_are_behind():
    assert blame(rank_1_behind("nccl"), {}).what.startswith(
        "rank 1 is behind only because it waits"
    )
    two_behind = MadeUpCalls(3, "nccl").call(ALL, "first").call([2], "second", returned=False)
    assert blame(two_behind, {}).what.startswith("ranks 0-1 are behind only because they wait")


@pytest.mark.parametrize(
    ("innermost", "ranks"),
    [
        (IN_SCRIPT, []),
        ("/env/lib/python3.11/site-packages/transformers/trainer.py:9 in log", []),
        ("/usr/lib/python3.11/threading.py:320 in wait", [1]),
        ("/env/lib/python3.11/site-packages/torch/utils/data/dataloader.py:9 in __next__", [1]),
    ],
)
def test_with_no_flight_recorder_only_a_rank_that_cannot_be_at_item_is_named(innermost, ranks):
    blind = OUTSIDE._replace(knows_completed=False)
    positions = {0: blind, 1: blind._replace(stack=(IN_SCRIPT, innermost)), 2: blind}
    assert blame(rank_1_behind("nccl"), positions).ranks == ranks


def test_nobody_is_named_for_a_call_that_all_have_issued():
    found = blame(MadeUpCalls(3, "nccl").call(ALL, "first"), {1: OUTSIDE})
    assert found.ranks == [] and "GPUs" in found.advice


def test_a_rank_that_was_not_seen_standing_still_is_not_named():
    found = blame(rank_1_behind(), {}, unseen=[1])
    assert found.ranks == [] and "the state of rank 1 is unknown" in found.what


def test_waits_are_followed_to_the_rank_that_waits_for_nobody():
    made = MadeUpCalls(3, near=[0, 1], far=[1, 2])
    made.call([0], "a", group="near", returned=False).call([1], "b", group="far", returned=False)
    assert blame(made, {2: OUTSIDE}).ranks == [2]


def test_a_call_that_came_after_the_timeout_does_not_count():
    made = rank_1_behind().call([1], "second", returned=False, late_seconds=70)
    assert blame(made, {}).ranks == []
    assert blame(made, {}, too_late={1: 60.0}).ranks == [1]


def test_a_reduction_that_was_seen_in_a_wait_counts_however_late_its_pass_ends():
    made = rank_1_behind()
    made.entries[2][-1] = made.entries[2][-1]._replace(us=70_000_000)
    made.facts[2].sites[1].issuer = "DDP's reduction"
    late = {1: 60.0, 2: 60.0}
    assert blame(made, {}, too_late=late).ranks == [1, 2]
    entry = FlightEntry(position=2, op="all_reduce", sizes=[[1]], dtypes=["float32"])
    made.facts[2].add(FlightEntries(group=0, entries=[entry]), None)
    assert blame(made, {}, too_late=late).ranks == [1]


@pytest.mark.parametrize(("seconds", "named"), [(0, [1]), (100, [2])], ids=["in_time", "too_late"])
def test_a_rank_that_lost_its_peer_had_waited_if_its_call_was_in_time(seconds, named):
    """Rank 2's last snapshot shows no wait, as one from just after its error does."""
    calls = MadeUpCalls(3, other=ALL)
    how = {"returned": False, "late_seconds": START_US / 1e6}
    calls.call([0], "a", **how).call([1], "b", group="other", **how)
    calls.call([2], "a", returned=False, late_seconds=START_US / 1e6 + seconds)
    made, states = MadeUp(3), calls.states()
    for rank, facts in calls.facts.items():
        for event in (*facts.groups.values(), *facts.sites.values()):
            made.add(event, ranks=[rank])
    for rank, error in enumerate(["Timed out", "Timed out", "Connection closed by peer"]):
        state = replace(at(0, waiting=rank < 2), ledger=states[rank].ledger)
        made.raises(rank, f"gloo: {error}", 0, "RuntimeError", state)
    assert made.alarms() == [("hang", named)]


def test_the_minority_of_a_deadlock_is_named():
    made = MadeUpCalls(3, other=ALL).call([0, 2], "a").call([1], "b", group="other")
    found = blame(made, {})
    assert found.ranks == [1] and "deadlock" in found.what


def test_on_a_tie_the_rank_that_left_its_usual_order_is_named():
    made = MadeUpCalls(2, other=[0, 1])
    for step in range(4):
        made.call([0, 1], "a", step).call([0, 1], "b", step, group="other")
    made.call([0, 1], "a", 4).call([0], "b", 4, group="other").call([1], "a", 4)
    found = blame(made, {})
    assert found.ranks == [1] and "left the usual order" in found.what


def test_with_no_calls_on_record_the_stacks_decide():
    assert blame(MadeUpCalls(3), {2: OUTSIDE}).ranks == [2]
    assert blame(MadeUpCalls(3), dict.fromkeys(ALL, OUTSIDE)).ranks == []


@pytest.mark.parametrize(
    ("unfinished", "paused", "ranks"),
    [
        ([1, 1, 1], 60, [1]),
        ([1, 0, 1], 60, []),
        ([2, 1, 2], 60, []),
        ([1, 1, 2], 60, []),
        ([1, 1, 1], 0, []),
    ],
    ids=["alone", "all_finished_it", "none_finished_it", "two_did_not", "just_issued"],
)
def test_a_gpu_is_named_if_it_alone_has_not_finished_a_call(unfinished, paused, ranks):
    made = rank_1_behind("nccl")
    states = made.states()
    for rank, state in states.items():
        counts = Collectives(enqueued=0, completed=0, unfinished={"0": unfinished[rank]})
        state.snapshot = Snapshot(collectives=counts, positions={"0": len(made.entries[rank])})
    positions = dict.fromkeys(ALL, WAITING._replace(paused=paused))
    assert hang_blame.find(positions, [], Ledgers(made.facts, states), None, {}).ranks == ranks


def ring(ranks, steps=1, **how):
    """Each rank sends to the next one, and only then receives."""
    made = MadeUpCalls(ranks + 1, "nccl")
    for step in range(steps):
        for rank in range(ranks):
            made.transfer(rank, "send", (rank + 1) % ranks, step, **how)
            made.transfer(rank, "recv", (rank - 1) % ranks, step, **how)
    return made.call([ranks], "all_reduce of a bystander", steps)


@pytest.mark.parametrize(
    ("made", "ranks"),
    [
        (ring(2), [0, 1]),
        (ring(3), [0, 1, 2]),
        (ring(2, steps=9), [0, 1]),
        (ring(2, size_bytes=8), [0, 1]),
        (ring(2, blocking=False), [0, 1]),
    ],
    ids=["two", "three", "hosts_ran_ahead", "small_and_new", "isend_on_one_stream"],
)
def test_sends_that_cross_on_nccl_are_a_deadlock(made, ranks):
    found = blame(made, {})
    assert (found.ranks, found.step) == (ranks, 0) and "deadlock" in found.what


@pytest.mark.parametrize(
    "made",
    [
        ring(2, blocking=False, batched=True),
        ring(3, blocking=False),
        ring(2, steps=9, size_bytes=8),
    ],
    ids=["batched", "isend_to_different_peers", "small_in_every_step"],
)
def test_sends_that_may_cross_are_not_blamed_for_a_hang(made):
    assert blame(made, {}).ranks == []


def test_sends_in_the_right_order_are_not_blamed_for_a_hang():
    made = MadeUpCalls(2, "nccl").transfer(0, "send", 1).transfer(0, "recv", 1)
    assert blame(made.transfer(1, "recv", 0).transfer(1, "send", 0), {}).ranks == []


@pytest.mark.parametrize(("tag", "ranks"), [(2, [0, 1]), (1, [])])
def test_a_send_and_a_receive_are_named_only_if_their_tags_differ(tag, ranks):
    made = MadeUpCalls(2).transfer(0, "send", 1, tag=1, waits=True)
    assert blame(made.transfer(1, "recv", 0, tag=tag, waits=True), {}).ranks == ranks
