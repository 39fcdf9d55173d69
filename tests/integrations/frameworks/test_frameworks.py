"""Steps, metrics and verdicts under the real frameworks."""

import json
from pathlib import Path

import pytest
from agents import verdict
from clusters import with_frameworks
from launching import JOBS, PATIENT, alarms, cli_json, free_port, told, until

import distlog

pytestmark = pytest.mark.slow

JOB = JOBS / "frameworks.py"


def series(name, *run):
    found = cli_json("metrics", *run, "--rank", 0)["series"]
    return {step: value for one in found if one["name"] == name for step, value in one["points"]}


def logged(name):
    return json.loads(Path(f"{name}.json").read_text())


def faults(*run):
    """A busy machine makes true stragglers."""
    found = alarms(distlog.load(*run))
    return [(f.code, f.ranks, f.step) for f in found if f.code != "straggler"]


def test_steps_and_metrics_are_the_framework_s_own():
    with_frameworks(JOB, "forked", DISTLOG=None).wait(timeout=400)
    runs = {run["name"]: run for run in cli_json("runs")["runs"]}
    assert len(runs) == 11 and not any(run["unavailable_hooks"] for run in runs.values())
    healthy = [name for name in runs if not name.endswith("raises")]
    ends = {name: (runs[name]["status"], runs[name]["steps"], faults(name)) for name in healthy}
    assert ends == dict.fromkeys(healthy, ("succeeded", 20, []))
    for name in runs.keys() - healthy:
        assert (name, faults(name)) == (name, [("crash", [1], 7)])

    for name, path in {"trainer": "failed/checkpoint-6", "lightning": "saved/step=6.ckpt"}.items():
        left = f"the last complete one is {Path(path).absolute()}, saved after step 5."
        assert left in told(alarms(distlog.load(f"{name}-raises"))[0])
    origin = cli_json("perf", "trainer-resumed")["resumed_from"]
    assert (origin["run"], origin["step"]) == (distlog.load("trainer").path.name, 13)

    checked = cli_json("doctor", "trainer-resumed")["checked"]
    [resume] = (one for one in checked if one["code"] == "bad_resume")
    assert resume["compared"].startswith("the load restored 2 weights and 4 moments from step 13")

    pairs = logged("lightning")
    means = {step: sum(pairs[2 * step : 2 * step + 2]) / 2 for step in range(20)}
    assert series("train_loss", "lightning") == pytest.approx(means, rel=1e-4)
    assert series("loss", "lightning") == pytest.approx(means, rel=1e-4)
    assert list(series("val_loss", "lightning")) == [9, 19]  # and none from the sanity check
    # A validation leaves Lightning's DDP wrapper in eval mode, while the model in it trains on.
    assert {event.step for event in distlog.load("lightning").events("torch.batch")} == {*range(20)}
    assert list(series("train_loss", "lightning-resumed")) == list(range(20))

    expected = dict(zip((4, 9, 14, 19), logged("trainer"), strict=True))
    assert series("trainer/loss", "trainer") == pytest.approx(expected, rel=1e-4)
    assert list(series("eval_loss", "trainer")) == [9, 19]
    assert list(series("loss", "trainer-resumed")) == list(range(14, 20))
    for name in ("accelerate", "accelerate-two"):
        assert list(series("train_loss", name)) == list(range(20))


def test_lightning_s_own_ranks_make_one_run_with_one_verdict():
    job = with_frameworks(JOB, "lightning", "is-killed", **PATIENT).wait(None, 400)
    until(lambda: "distlog: next:" in job.stderr)  # Lightning may kill rank 0 before that
    [run] = cli_json("runs")["runs"]
    assert (run["name"], run["status"], run["world_size"]) == ("frameworks", "failed", 2)
    assert faults() == [("killed", [1], 7)]
    assert "died of SIGKILL at step 7" in verdict(job) and job.stderr.count("distlog: next:") == 1


def test_accelerate_launch_gives_what_torchrun_does():
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    port = f"--main_process_port={free_port()}"
    job = with_frameworks(*launch, port, JOBS / "scheduled.py", "raises", **PATIENT).wait(1)
    [run] = cli_json("runs")["runs"]
    assert (run["name"], run["exit_codes"]["1"]) == ("scheduled", 1)
    assert faults() == [("crash", [1], 7)] and job.stderr.count("distlog: next:") == 1


def test_ray_s_restart_is_an_attempt_and_the_worker_s_error_its_cause():
    local = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    quick = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": 0.05, "RAY_TRAIN_METRICS_ENABLED": 0}
    quick["RAY_worker_niceness"] = 0  # or the other tests starve its workers
    # Ray gives its node 30 s to start and its workers 60 s, which a busy machine can exceed.
    patient = PATIENT | {
        "RAY_raylet_start_wait_time_s": 300,
        "RAY_worker_register_timeout_seconds": 300,
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": 300,
    }
    job = with_frameworks(JOB, "ray", is_cut_off=True, **local, **quick, **patient).wait(0, 400)
    [run] = cli_json("runs")["runs"]
    assert (run["name"], run["status"], run["attempts"]) == ("trial", "succeeded", 2)
    assert (run["world_size"], run["steps"], run["unavailable_hooks"]) == (2, 20, {})
    assert faults() == [("crash", [1], 7)] and job.stderr.count("distlog: next:") == 1
    assert "Ray Train restarted the job" in told(distlog.load().findings[0])
    expected = {step: 1 / (step + 1) for step in range(20)}
    assert series("train_loss", "--attempt", 1) == pytest.approx(expected, rel=1e-4)
