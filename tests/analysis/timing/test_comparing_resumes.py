"""`diff` of a run and the run that goes on from it."""

import pytest
from launching import cli_json
from made_up import MadeUp
from made_up_metrics import with_metric


def test_runs_that_share_no_step_are_compared_by_the_end_of_each():
    def loss(step, rank):
        return 200 - step

    runs = [with_metric(MadeUp(), loss, steps).load() for steps in (range(40), range(40, 80))]
    [figure] = cli_json("diff", *(run.path for run in runs))["metrics"]
    # The means of steps 30-39 and 70-79.
    assert (figure["before"], figure["after"]) == pytest.approx((165.5, 125.5))
    assert figure["step"] is None
