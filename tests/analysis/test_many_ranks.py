"""The series of every rank are read, so the one rank at fault is found and all are counted."""

import math
import random

import pytest
from launching import cli, cli_json
from made_up import MadeUp, at
from made_up_metrics import with_metric
from made_up_times import timed, with_memory

from distlog.events.learning import Batch, CheckedWeight, CheckedWeights, Checksums
from distlog.events.metrics import LOSS, MetricName, MetricValues, Point, SeriesPart, Waiting
from distlog.events.timing import StepWaits, TimeWindow

RANKS, ODD = 160, 91


@pytest.fixture
def made():
    return MadeUp(RANKS)


def add_losses(made, odd_value=None):
    for rank in made.ranks:
        draw = random.Random(rank)
        values = [2 / (1 + step) + draw.uniform(0.5, 0.6) for step in range(100)]
        if rank == ODD and odd_value:
            values[90] = odd_value
        points = [Point(step, made.us + step, value) for step, value in enumerate(values)]
        part = SeriesPart(name="loss", source=LOSS, serial=0, points=points)
        made.add(MetricValues(series=[part]), 99, [rank])
    return made


def add_waits(made, is_late=lambda step, rank: False):
    for rank in made.ranks:
        waited_ms = [1 if is_late(step, rank) else 50 + rank % 7 for step in range(200)]
        waits = [StepWaits(step, "host", 100, {"0": ms}) for step, ms in enumerate(waited_ms)]
        window = {"number": 9, "end_us": made.us, "steps": 200, "spent_ms": [20_000, *[0] * 5]}
        made.add(TimeWindow(**window, waits=waits), 199, [rank])
    return made


def test_a_healthy_run_gets_no_warning(made):
    with_memory(lambda place, rank: 0, add_waits(add_losses(made)), points=20)
    assert made.alarms() == []


def test_a_spike_that_stays_below_the_first_losses_is_found(made):
    assert add_losses(made, odd_value=2.4).alarms() == [("loss_spike", [ODD])]


def test_a_loss_that_is_not_finite_is_named_and_shown(made):
    assert add_losses(made, odd_value=math.nan).alarms() == [("non_finite", [ODD])]
    assert "nan" in cli("metrics", made.path).lower()


@pytest.mark.parametrize(
    ("is_late", "found"),
    [
        (lambda step, rank: rank == ODD, [("straggler", [ODD])]),
        (lambda step, rank: rank == ODD and step >= 155, [("straggler", [ODD])]),
        (lambda step, rank: rank == ODD + step % 2, []),
    ],
    ids=["always", "only at the end", "in turn"],
)
def test_a_rank_that_is_late(made, is_late, found):
    assert add_waits(made, is_late).alarms() == found


def test_every_rank_that_leaks_is_named(made):
    with_memory(lambda place, rank: place * 50 * (rank % 2), made, points=40)
    assert made.alarms() == [("memory_growth", list(range(1, RANKS, 2)))]


def test_two_distant_ranks_with_the_same_batches_are_named(made):
    for rank in made.ranks:
        for step in range(4):
            fingerprint = 10 * (13 if rank == ODD else rank) + step
            made.add(Batch(fingerprint=fingerprint, replicas="0-159"), step, [rank])
    assert made.alarms() == [("repeated_data", [13, ODD])]


def test_the_replica_that_drifts_is_found(made):
    made.add(CheckedWeights(model=0, groups=["0-159"], weights=[CheckedWeight("w", 8, 0)]), 0)
    for step in range(6):
        for ranks, total in ((set(made.ranks) - {ODD}, step), ([ODD], step + (step > 2))):
            made.add(Checksums(model=0, updates=step, sums=[total], norms=[1 + step]), step, ranks)
    assert made.alarms() == [("replica_drift", [ODD])]


def test_speed_is_of_all_ranks(made):
    timed(lambda step, rank: {"compute": 100}, steps=20, made=made).load()
    said = " ".join(cli("perf", made.path).split())
    assert "on 160 ranks" in said and "25,600 samples a second" in said  # 16 in 0.1 s on each
    assert len(cli_json("perf", made.path)["ranks"]) == RANKS


def test_a_value_counts_once_if_it_was_written_and_still_waited_and_damage_costs_one_event():
    made = MadeUp(1).add(MetricName(number=0, name="loss", source=LOSS))
    points = [Point(step, made.us + step, 10.0 - step) for step in range(3)]
    for part in ({"serial": 0, "points": points[:2]}, {"serial": "x", "points": points}):
        made.add(MetricValues(series=[SeriesPart(name="loss", source=LOSS, **part)]), 1)
    state = at(2)
    state.metrics = [Waiting(0, point.step, *point) for point in points[1:]]
    rows = made.exits(0, -9, state).load().sql("SELECT step, value FROM metrics")
    assert rows == [{"step": 0, "value": 10}, {"step": 1, "value": 9}, {"step": 2, "value": 8}]


@pytest.mark.parametrize(
    ("serials", "times"), [([1, 2, 3], [1, 2, 3]), ([0, 2, 3], [1, 2, 3]), ([1, 2, 3], [3, 2, 1])]
)
def test_waiting_values_keep_their_order_past_a_gap_and_a_clock_that_was_set_back(serials, times):
    made = MadeUp(1).add(MetricName(number=0, name="loss", source=LOSS))
    with_metric(made, lambda step, rank: step, range(2))
    state = at(3)
    state.metrics = [
        Waiting(0, n, n, made.us + us, n) for n, us in zip(serials, times, strict=True)
    ]
    rows = made.exits(0, -9, state).load().sql("SELECT value FROM metrics")
    assert [row["value"] for row in rows] == [0, 1, 2, 3]


def test_an_impossible_step_costs_only_its_value():
    points = [Point(0, 1, 0.5), Point(10**19, 2, 0.4)]
    values = MetricValues(series=[SeriesPart(name="loss", source=LOSS, serial=0, points=points)])
    assert MadeUp(1).add(values, 1).load().sql("SELECT value FROM metrics") == [{"value": 0.5}]


def test_a_table_that_cannot_be_written_does_not_cost_the_verdict(monkeypatch):
    monkeypatch.setattr("distlog.merge.tables.literal", lambda path: "'raised on purpose/table'")
    findings = add_losses(MadeUp(2)).raises(1, "bad batch").load().findings
    assert (findings[0].code, findings[0].ranks) == ("crash", [1])
    assert any("not checked for non_finite" in finding.summary for finding in findings)
