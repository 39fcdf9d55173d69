"""The jobs of gpu_cases.py get the verdicts that their docstrings give."""

from on_gpus import torchrun_case


def test_a_healthy_job_under_torchrun_gets_no_warning():
    outcome = torchrun_case("healthy_ddp", ranks=2)
    assert [result["rank"] for result in outcome.results] == [0, 1]
    assert outcome.alarms == []
