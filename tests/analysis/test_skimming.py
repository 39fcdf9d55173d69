"""Of a very large run, the series of only some ranks are read. The rank at fault is among them."""

import math
import random

import pytest
from launching import cli, cli_json
from made_up import MadeUp
from made_up_times import timed, with_memory

from distlog.analysis import skimming
from distlog.events.collectives import WaitTimes
from distlog.events.job import Steps
from distlog.events.learning import Checked, CheckedWeights, Checksums
from distlog.events.metrics import LOSS, MetricValues, Point, SeriesPart

RANKS, ODD = 160, 91


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(skimming, "_MOST_EVENTS", 100)
    monkeypatch.setattr(skimming, "_FEWEST_RANKS", 16)


def alarms(made):
    made.load()
    findings = cli_json("doctor", made.path, code=made.has_error)["findings"]
    assert any("of 160 ranks" in finding["summary"] for finding in findings)
    return [(f["code"], f["ranks"]) for f in findings if f["severity"] != "note"]


@pytest.fixture
def made():
    made = MadeUp(RANKS)
    made.has_error = False
    return made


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


def add_waits(made, late=None):
    for rank in made.ranks:
        waited_ms = 1 if rank == late else 50 + rank % 7
        times = WaitTimes(clock="host", steps=[(step, 100, waited_ms) for step in range(2, 34)])
        made.add(times, 34, [rank])
    return made.add(Steps(count=100, total_ms=10_000, max_ms=100, phases_ms={}), 99)


def test_a_healthy_run_gets_no_warning(made):
    assert alarms(with_memory(lambda place, rank: 0, add_waits(add_losses(made)), points=20)) == []


def test_a_spike_that_stays_below_the_first_losses_is_found(made):
    assert alarms(add_losses(made, odd_value=2.4)) == [("loss_spike", [ODD])]


def test_a_loss_that_is_not_finite_is_read(made):
    add_losses(made, odd_value=math.nan).load()
    assert "nan" in cli("metrics", made.path).lower()


def test_the_straggler_is_found(made):
    assert alarms(add_waits(made, late=ODD)) == [("straggler", [ODD])]


def test_the_rank_that_leaks_is_found(made):
    with_memory(lambda place, rank: place * 50 * (rank == ODD), made, points=40)
    assert alarms(made) == [("memory_growth", [ODD])]


def test_the_replica_that_drifts_is_found(made):
    made.add(CheckedWeights(model=0, groups=["0-159"], weights=[Checked("w", 8, 0)]), 0)
    for step in range(6):
        for ranks, total in ((set(made.ranks) - {ODD}, step), ([ODD], step + (step > 2))):
            made.add(Checksums(model=0, updates=step, sums=[total], norms=[1 + step]), step, ranks)
    made.has_error = True
    assert alarms(made) == [("replica_drift", [ODD])]


def test_speed_is_of_all_ranks_and_json_has_every_one(made):
    timed(lambda step, rank: {"compute": 100}, steps=20, made=made).load()
    said = " ".join(cli("perf", made.path).split())
    assert "on 160 ranks" in said and "25,600 samples a second" in said  # 16 in 0.1 s on each
    assert "This run is large" in said
    assert len(cli_json("perf", made.path)["ranks"]) == RANKS
