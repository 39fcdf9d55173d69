"""What the fake GPUs cannot show: values, real kernels, real NCCL and NVML. One GPU is enough."""

import json
import statistics
import subprocess

import pytest
from launching import JOBS, alarms, cli_json, told, torchrun

import distlog

# Ranks and tests take turns on one GPU, so their speed means nothing.
ABOUT_SPEED = {"straggler", "slowdown", "uneven_work", "input_bound"}
MOST_ADDED_BYTES = 16 << 20


def start(case, ranks, **variables):
    job = JOBS / "real_gpu_cases.py"
    return torchrun(job, case, ranks=ranks, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=500, **variables)


def results(job):
    lines = [line for line in job.wait(timeout=300).stdout.splitlines() if line[:7] == "RESULT "]
    return sorted((json.loads(line[7:]) for line in lines), key=lambda result: result["rank"])


def faults():
    return [finding for finding in alarms(distlog.load()) if finding.code not in ABOUT_SPEED]


def recorded_losses(rank):
    series = cli_json("metrics")["series"]
    (points,) = (one["points"] for one in series if (one["name"], one["rank"]) == ("loss", rank))
    return dict(points)


def assert_untouched(case, ranks):
    """Returns each rank's results, which are the same with distlog on and off."""
    on, off = map(results, [start(case, ranks), start(case, ranks, DISTLOG=0)])
    assert len(on) == ranks
    for recorded, plain in zip(on, off, strict=True):
        assert recorded.pop("peak_bytes") - plain.pop("peak_bytes") <= MOST_ADDED_BYTES
        assert recorded == plain
    assert faults() == []
    return on


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("ddp", 2),
        ("fsdp", 2),
        ("first_fsdp", 2),
        ("tensor_parallel", 2),
        ("open_receive", 2),
        ("scaled", 1),
        ("compiled", 1),
        ("compiled_into_cuda_graphs", 1),
        ("captured_blocks", 1),
        ("profiled", 1),
        ("images", 1),
    ],
)
def test_a_healthy_job_keeps_its_bits_and_its_loss_is_recorded(case, ranks):
    for result in assert_untouched(case, ranks):
        expected = dict(enumerate(result["losses"]))
        assert recorded_losses(result["rank"]) == pytest.approx(expected, rel=1e-5)


def test_a_step_that_is_one_cuda_graph_keeps_its_bits():
    assert_untouched("captured_whole", 1)


def test_a_resume_goes_on_from_a_checkpoint_that_a_thread_saved():
    results(start("resumed", 2))
    losses = results(start("resumed", 2))[0]["losses"]
    assert recorded_losses(0) == pytest.approx(dict(enumerate(losses, 20)), rel=1e-5)
    assert faults() == []


def test_the_gpu_is_the_one_that_nvidia_smi_names_and_it_times_the_step():
    (result,) = results(start("host_ahead", 1))
    query = ["nvidia-smi", "--query-gpu=uuid,name", "--format=csv,noheader"]
    (gpu,) = distlog.load().events("job.gpu")
    assert f"{gpu.data['uuid']}, {gpu.data['name']}" in subprocess.check_output(query, text=True)
    perf = cli_json("perf")
    assert perf["ranks"][0]["clock"] == "device"
    assert statistics.fmean(one["utilization_percent"] for one in perf["gpus"]) > 50
    assert perf["ranks"][0]["step_ms"]["compute"] == pytest.approx(result["step_ms"], rel=0.2)


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("bad_token", "crash", "device-side assert"),
        ("not_a_number", "non_finite", "step 9"),
        ("leaking", "out_of_memory", "had grown by"),
        ("too_large", "out_of_memory", "asked for"),
        ("stuck", "hang", "wait_for_data"),
        ("lone_collective", "collective_mismatch", "log_mean"),
    ],
)
def test_the_rank_at_fault_is_named(case, code, words):
    start(case, 2).wait(None)
    first = faults()[0]
    assert (first.code, first.ranks) == (code, [1]) and words in told(first), told(first)
