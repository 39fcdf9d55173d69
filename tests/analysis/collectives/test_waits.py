"""The search for a deadlock finds the circle, with work in proportion to the ranks."""

import itertools

from distlog.analysis.collectives.waits import Wait, in_a_circle

RANKS = 131_072


def wait(waiting, missing):
    return Wait(None, 1, list(waiting), list(missing))


def counted_ranks(most_uses):
    """Returns ranks that fail the test once they have been hashed or compared too often."""
    uses = itertools.count()

    class Rank(int):
        def __hash__(self):
            assert next(uses) < most_uses
            return int(self)

        def __eq__(self, other):
            assert next(uses) < most_uses
            return int(self) == int(other)

    return [Rank(rank) for rank in range(RANKS)]


def test_a_long_chain_that_leads_into_a_deadlock_is_left_out():
    ranks = counted_ranks(20 * RANKS)
    chain = [wait([rank], [following]) for rank, following in itertools.pairwise(ranks)]
    assert in_a_circle([*chain, wait(ranks[-1:], ranks[-2:-1])], []) == [RANKS - 2, RANKS - 1]


def test_one_rank_against_all_others_is_the_minority():
    odd, *others = counted_ranks(20 * RANKS)
    assert in_a_circle([wait(others, [odd]), wait([odd], others)], []) == [0]


def test_a_rank_of_the_circle_that_is_not_blocked_is_named():
    circle = [wait([0], [1]), wait([1], [2]), wait([2], [0]), wait([3], [0])]
    assert in_a_circle(circle, at_work=[2, 3]) == [2]
    assert in_a_circle(circle, at_work=[]) == [0, 1, 2]
