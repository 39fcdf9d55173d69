"""`diff` of a run and the run that goes on from it."""

import pytest
from launching import cli_json
from made_up import MadeUp
from made_up_metrics import with_metric
from made_up_resumes import add_load

from distlog.events.job import Model
from distlog.events.learning import Optimizer
from distlog.events.metrics import RATE


def test_runs_that_share_no_step_are_compared_by_the_end_of_each():
    def loss(step, rank):
        return 200 - step

    runs = [with_metric(MadeUp(), loss, steps).load() for steps in (range(40), range(40, 80))]
    [figure] = cli_json("diff", *(run.path for run in runs))["metrics"]
    # The means of steps 30-39 and 70-79.
    assert (figure["before"], figure["after"]) == pytest.approx((165.5, 125.5))
    assert figure["step"] is None


@pytest.mark.parametrize(
    ("before", "after", "varies", "changed"),
    [
        ({"lr": 0.01, "initial_lr": 0.1}, {"lr": 0.07, "initial_lr": 0.1}, True, []),
        ({"lr": 0.01, "initial_lr": 0.1}, {"lr": 0.07, "initial_lr": 0.2}, True, [(0.1, 0.2)]),
        ({"lr": 0.01}, {"lr": 0.07}, True, []),  # a schedule by hand
        ({"lr": 0.01}, {"lr": 0.07}, False, [(0.01, 0.07)]),
    ],
)
def test_the_position_of_a_schedule_is_no_setting(before, after, varies, changed):
    a = MadeUp().add(Optimizer(name="SGD", settings=before), 0)
    with_metric(a, lambda step, rank: 0.01 * (1 + step * varies), range(5), "lr", RATE)
    b = add_load(MadeUp(), 40).add(Optimizer(name="SGD", settings=after), 40)
    setup = cli_json("diff", a.load().path, b.load().path)["setup"]
    assert [(one["before"], one["after"]) for one in setup if "lr" in one["name"]] == changed


def test_a_model_with_no_wrapper_is_named_alone():
    a, b = (MadeUp().add(Model(name="Net", wrapper=name)).load() for name in ("", "fully_shard"))
    [change] = cli_json("diff", a.path, b.path)["setup"]
    assert (change["before"], change["after"]) == ("Net", "Net in fully_shard")
