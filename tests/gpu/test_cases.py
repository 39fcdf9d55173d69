"""The jobs of gpu_cases.py get the verdicts that their docstrings give."""

import pytest
from launching import told
from on_gpus import gpu_case, torchrun_case


def test_a_healthy_job_under_torchrun_gets_no_warning():
    outcome = torchrun_case("healthy_ddp", ranks=2)
    assert [result["rank"] for result in outcome.results] == [0, 1]
    assert outcome.alarms == []


@pytest.mark.parametrize(
    ("case", "code", "site"),
    [
        ("stuck_loader", "hang", "next_batch"),
        ("skipped_collective", "collective_mismatch", "log_mean"),
    ],
)
def test_the_rank_at_fault_is_named_after_the_watchdogs_abort(case, code, site):
    first = gpu_case(case, check=False).alarms[0]
    assert (first.code, first.ranks, first.step) == (code, [1], 7) and site in told(first)
