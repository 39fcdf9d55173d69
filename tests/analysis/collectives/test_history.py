"""A call that one rank added or left out is found at its step, however long the job went on."""

import pytest
from made_up_ledgers import MadeUpCalls

from distlog.analysis.collectives import history


def trained(lines_of, ranks=3, steps=40):
    """`lines_of(rank, step)` gives a step's calls, or None for the usual one."""
    made = MadeUpCalls(ranks)
    for step in range(steps):
        for rank in range(ranks):
            lines = lines_of(rank, step)
            for line in ["backward"] if lines is None else lines:
                made.call([rank], line, step)
    return made


def at(rank, step, lines):
    return lambda *now: lines if now == (rank, step) else None


def slip_of(ledgers):
    return history.find(ledgers.groups[0], ledgers)


def test_a_call_that_one_rank_left_out_is_found():
    slip = slip_of(trained(at(1, 5, [])).ledgers())
    assert (slip.step, slip.ranks, slip.others) == (5, [1], [0, 2])
    assert ([site.site for site in slip.fewer], slip.more) == (["backward"], [])
    assert slip.offsets == {0: 39, 1: 38, 2: 39}


@pytest.mark.parametrize("rank", [0, 1])
def test_of_two_ranks_the_one_that_left_its_pattern_is_named(rank):
    slip = slip_of(trained(at(rank, 5, ["backward", "log"]), ranks=2).ledgers())
    assert (slip.ranks, [site.site for site in slip.more]) == ([rank], ["log"])


def test_a_step_that_has_left_the_ring_is_found_from_the_patterns():
    made = trained(at(1, 5, []))
    assert slip_of(made.ledgers(kept=8)) is None
    slip = slip_of(made.record_patterns().ledgers(kept=8))
    assert (slip.step, slip.ranks) == (5, [1])


def test_a_call_that_is_made_up_for_a_step_later_is_no_slip():
    late = {(1, 5): [], (1, 6): ["backward", "backward"]}
    assert slip_of(trained(lambda *now: late.get(now)).ledgers()) is None


def test_ranks_that_differ_in_many_steps_are_meant_to():
    made = trained(lambda rank, step: [] if rank == 1 and step % 2 else None)
    assert slip_of(made.ledgers()) is None


def test_the_share_of_steps_with_a_call():
    ledgers = trained(lambda rank, step: [] if step % 4 else None, steps=41).ledgers()
    assert history.share_of_steps(ledgers.groups[0], ledgers) == 0.25
