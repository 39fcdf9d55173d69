"""The jobs of gpu_cases.py get the verdicts that their docstrings give."""

import pytest
from launching import cli_json, told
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


def test_functional_collectives_are_compared_in_a_group_that_a_mesh_split_off():
    first = gpu_case("split_group_mismatch", check=False).alarms[0]
    assert (first.code, first.ranks, first.step) == ("collective_mismatch", [2], 7)
    words = ("called all_gather", "called all_reduce", "in share", "`shard`")
    assert all(word in told(first) for word in words), told(first)


def test_both_ranks_of_crossed_sends_are_named():
    first = gpu_case("crossed_sends", check=False).alarms[0]
    assert (first.code, first.ranks, first.step) == ("hang", [0, 1], 7)
    assert "deadlock" in first.summary and "in swap" in first.evidence[0]


def about(part_ms, step_ms, outcome):
    """Within a tenth, or within what the job measured that a busy host added to its step."""
    added_ms = max(result["step_ms"] for result in outcome.results) - step_ms
    # The job's mean is of one more step.
    return pytest.approx(part_ms, rel=0.1, abs=max(added_ms, 0) * 1.1)


@pytest.mark.parametrize(
    ("case", "compute_ms", "communication_ms"),
    [
        ("healthy_ddp", 100, 0),
        ("healthy_gpu_bound_pipeline", 300, 0),
        ("healthy_overlapped_fsdp", 480, 20),
        ("healthy_plain_all_reduce", 150, 150),
    ],
)
def test_a_step_is_divided_as_its_compute_stream_spent_it(case, compute_ms, communication_ms):
    outcome, step_ms = gpu_case(case, 2), compute_ms + communication_ms
    assert outcome.alarms == []
    for rank in cli_json("perf", outcome.run.path)["ranks"]:
        assert rank["clock"] == "device"
        assert rank["step_ms"]["compute"] == about(compute_ms, step_ms, outcome)
        if communication_ms:
            assert rank["step_ms"]["communication"] == about(communication_ms, step_ms, outcome)
        assert rank["step_ms"]["data"] < 0.1 * compute_ms


def test_a_slow_gpu_computes_for_as_long_as_the_others_compute_and_wait():
    outcome = gpu_case("slow_gpu")
    assert [(f.code, f.ranks) for f in outcome.alarms] == [("straggler", [2])]
    fast, _, slow = (rank["step_ms"] for rank in cli_json("perf", outcome.run.path)["ranks"])
    found = [fast["compute"], fast["communication"], slow["compute"]]
    assert found == about([100, 100, 200], 200, outcome)


def test_each_group_has_its_count_of_calls_that_the_gpu_has_not_finished():
    exits = gpu_case("split_group_mismatch", check=False).run.events("job.exit")
    counts = [event.data["state"]["snapshot"]["collectives"]["unfinished"] for event in exits]
    # The default group has none open, and the mesh's group has the call that does not fit.
    assert len(counts) == 3 and all(list(count.values()) == [0, 1] for count in counts), counts
