"""The time that a step waits for each axis."""

import pytest
from launching import cli_json
from made_up import MadeUp
from made_up_ledgers import MadeUpCalls
from made_up_times import timed

from distlog.events.layout import DATA, RankLayout


@pytest.mark.parametrize("pause", [None, "checkpoint", "evaluation"])
def test_a_wait_for_another_ranks_pause_is_no_cost_of_an_axis(pause):
    def spend(step, rank):
        parts = {"compute": 30, "communication": 10}
        if pause and rank == 0 and step % 10 == 9:
            parts[pause] = 2000
        if pause and rank == 1 and step % 10 == 0 and step > 0:
            parts["communication"] += 2000
        return parts

    made = MadeUp(2)
    made.add(RankLayout(groups={DATA: "0-1"}))
    calls = MadeUpCalls(2).call([0, 1], "train.py:1")
    made.add(calls.facts[0].groups[0]).add(calls.facts[0].sites[0])
    timed(spend, steps=50, made=made)
    for rank, state in calls.states().items():
        made.exits(rank, 0, state)
    run = made.load()
    [cost] = cli_json("perf", run.path)["axes"]
    assert cost["axis"] == DATA
    assert (cost["waited_ms_per_step"], cost["share_of_step"]) == pytest.approx((10, 0.25))
