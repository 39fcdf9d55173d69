"""Spikes in made-up losses, each beside the healthy course that looks most like it."""

import random

import pytest
from made_up import MadeUp

from distlog.events.metrics import LOSS, MetricValues, Point, SeriesPart

NOISE = random.Random(0)
STEADY = [2.5 + NOISE.gauss(0, 0.03) for _ in range(100)]
EASY = [2.3, 1.0, *(NOISE.expovariate(1000) for _ in range(100))]


def alarms_of(*by_rank):
    made = MadeUp(len(by_rank))
    for rank, values in enumerate(by_rank):
        points = [Point(step, step + 1, value) for step, value in enumerate(values)]
        part = SeriesPart(name="loss", source=LOSS, serial=0, points=points)
        made.add(MetricValues(series=[part]), ranks=[rank])
    return made.alarms()


@pytest.mark.parametrize(
    ("values", "is_spike"),
    [
        ([11, *STEADY, 8], True),
        ([11, *STEADY, 3.5], False),
        ([*EASY, 500], True),
        ([*EASY, 2], False),  # one hard sample
        ([-value for value in STEADY] + [50], True),
        ([0.0] * 30 + [0.7], False),  # a term that is switched on
        ([NOISE.lognormvariate(0, 1.5) for _ in range(2000)], False),
    ],
)
def test_a_spike_is_judged_by_the_losss_own_range(values, is_spike):
    assert alarms_of(values) == ([("loss_spike", [0])] if is_spike else [])


def test_a_steady_climb_is_no_spike():
    assert alarms_of([1.05**step for step in range(200)]) == [("diverging", [])]


def test_a_spike_on_all_ranks_at_once_names_none():
    assert alarms_of([*STEADY, 99], [*STEADY, 80]) == [("loss_spike", [])]
