"""input_bound and slowdown, and the healthy jobs that look most like them."""

import random

import pytest
from launching import told
from made_up_times import timed


def test_a_loader_that_turns_slow_is_named_with_its_step_before_the_slowdown():
    # The batch of step 60 is fetched at the end of step 59.
    run = timed(lambda step, rank: {"compute": 20, "data": 100 if step >= 59 else 1}).load()
    waiting, slower = run.findings
    assert (waiting.code, waiting.ranks, waiting.step) == ("input_bound", [0, 1], 60)
    assert "100 ms of each 120 ms step, at train.py:1 in data" in waiting.summary
    assert (slower.code, slower.step) == ("slowdown", 59)


@pytest.mark.parametrize(
    ("spend", "step", "words"),
    [
        (lambda step, rank: {"compute": 105, "data": 54}, 0, "54 ms of each 159 ms"),
        (lambda step, rank: {"compute": 20, "data": 400 * (step % 8 == 7)}, None, "from step"),
        (lambda step, rank: {"compute": 20, "data": 90 * (49 <= step < 120)}, 50, "to step 119"),
    ],
    ids=["from the start", "workers that run dry", "for a while"],
)
def test_other_ways_to_wait(spend, step, words):
    [finding] = timed(spend).load().findings
    assert finding.code == "input_bound" and step in (None, finding.step)
    assert words in finding.summary


def test_a_short_wait_matters_in_a_long_job():
    def spend(step, rank):
        return {"compute": 6, "data": 8}

    assert timed(spend, steps=300).alarms() == []
    assert timed(spend, steps=9000, ranks=1).alarms() == [("input_bound", [0])]


def test_a_step_that_keeps_growing_is_traced_to_its_line():
    [finding] = timed(lambda step, rank: {"compute": 2, "other": 1.33 * step}, 150).load().findings
    assert (finding.code, finding.ranks) == ("slowdown", []) and finding.step < 20
    assert "goes to train.py:1 in other" in finding.summary


def test_a_rank_that_turns_slow_is_named_and_not_those_that_wait_for_it():
    def spend(step, rank):
        return {"compute": 30, "other" if rank == 2 else "communication": 70 * (step >= 120)}

    late, finding = timed(spend, ranks=4).load().findings
    assert (late.code, late.ranks) == ("straggler", [2])
    assert (finding.code, finding.ranks, finding.step) == ("slowdown", [2], 120)
    assert "from 30 ms to 100 ms" in told(finding)


def test_a_network_that_turns_slow_blames_no_rank():
    def spend(step, rank):
        return {"compute": 30, "communication": 80 if step >= 120 else 5}

    [finding] = timed(spend).load().findings
    assert finding.ranks == [] and finding.summary.endswith("goes to communication.")


def noisy(step, rank):
    return {"compute": 50 * random.Random(step).lognormvariate(0, 0.4), "data": 5}


def rank_0_saves(step, rank):
    waits = {"communication": 3000 * (rank > 0 and step % 20 == 0 < step)}
    return {"compute": 30, "checkpoint": 3000 * (rank == 0 and step % 20 == 19)} | waits


HEALTHY = {
    "a slow first step": lambda step, rank: {"compute": 30 if step else 60_000},
    "a slow first batch": lambda step, rank: {"compute": 30, "data": 20_000 * (step < 2)},
    "slow first steps": lambda step, rank: {"compute": 300 if step < 30 else 30},
    "checkpoints": rank_0_saves,
    "a save that is not seen": lambda step, rank: {"compute": 30, "other": 9000 * (step == 196)},
    "evaluation late on": lambda step, rank: {"compute": 30, "evaluation": 200 * (step > 150)},
    "a new epoch's workers": lambda step, rank: {"compute": 30, "data": 5000 * (step == 100)},
    "a slow spell that passes": lambda step, rank: {"compute": 200 if 80 < step < 130 else 30},
    "two kinds of step": lambda step, rank: {"compute": 200 if step % 2 else 20},
    "accumulation": lambda step, rank: {"compute": 20, "communication": 150 * (step % 4 == 3)},
    "a tiny model": lambda step, rank: {"compute": 0.5 + step / 100, "data": 2},
    "a loader that keeps up": lambda step, rank: {"compute": 100, "data": 20},
    "noise": noisy,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_has_no_finding(name):
    assert timed(HEALTHY[name]).alarms() == []


def test_one_rank_with_a_slow_loader_is_not_input_bound():
    def spend(step, rank):
        return {"compute": 20, "data" if rank == 1 else "communication": 100}

    assert timed(spend).alarms() == [("straggler", [1])]


def test_larger_batches_may_take_longer():
    def spend(step, rank):
        return {"compute": 30 if step < 100 else 120}

    assert timed(spend, batch=lambda step: 16 if step < 100 else 64).alarms() == []
    assert timed(spend).alarms() == [("slowdown", [])]
