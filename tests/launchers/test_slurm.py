"""Jobs on a real Slurm."""

import sys
import time
from pathlib import Path

import clusters
import pytest
from agents import verdict
from launching import BIN, JOBS, PATIENT, alarms, cli, cli_json, script, told, until

import distlog

pytestmark = pytest.mark.slow

JOB = JOBS / "scheduled.py"


@pytest.fixture
def slurm():
    with clusters.slurm() as started:
        yield started


def only_run():
    [run] = cli_json("runs")["runs"]
    return run


def state(slurm):
    """Of its one job, or nothing once that has ended."""
    time.sleep(0.3)
    return slurm.ask("squeue", "--noheader", "--format=%T")


def test_a_hang_under_srun_is_told_at_once_and_scancel_ends_in_one_verdict(slurm):
    job = slurm.start(
        "srun", "-n2", sys.executable, JOB, "hangs", DISTLOG_STALL_SECONDS=2, **PATIENT
    )
    until(lambda: "rank 1 stayed outside the collective" in verdict(job))
    assert "in wait_for_data" in job.stderr
    slurm.ask("scancel", "1")
    until(lambda: "distlog: next:" in job.stderr)
    assert job.wait(None).stderr.count("distlog: next:") == 1
    run = only_run()
    assert (run["status"], run["slurm_job_id"], run["world_size"]) == ("stopped", "1", 2)
    assert "job 1 on localhost" in cli("show")
    hang, stop = distlog.load().findings
    assert (hang.code, hang.ranks, hang.step) == ("hang", [1], 7)
    assert (stop.code, stop.ranks) == ("killed", []) and "outside by SIGTERM" in stop.summary


def test_a_killed_rank_under_srun_is_the_only_finding(slurm):
    job = slurm.start("srun", "-n2", sys.executable, JOB, "is-killed", **PATIENT).wait(None)
    [finding] = distlog.load().findings
    assert (finding.code, finding.ranks, finding.step) == ("killed", [1], 7)
    assert "Last memory samples" in told(finding) and "rank 0 (lost a peer)" in told(finding)
    assert only_run()["status"] == "failed" and job.stderr.count("distlog: next:") == 1


def test_ranks_that_fail_before_they_meet_leave_one_run(slurm):
    slurm.start("srun", "-n2", sys.executable, JOB, "raises-early", **PATIENT).wait(1)
    [finding] = distlog.load().findings
    assert (finding.code, finding.ranks, only_run()["world_size"]) == ("crash", [0, 1], 2)


@pytest.mark.parametrize(
    "step",
    [f"-n2 {sys.executable}", f"-n1 {BIN}/torchrun --standalone --nproc-per-node=2"],
    ids=["python", "torchrun"],
)
def test_a_requeued_job_is_a_new_attempt_of_its_run(slurm, step):
    batch = script(f"#!/bin/sh\nsrun {step} {JOB} hangs", "job.sh")
    slurm.start("sbatch", "-n2", "--requeue", batch, **PATIENT).wait()
    until(Path("reached").exists)
    slurm.ask("scontrol", "requeue", "1")
    until(lambda: not state(slurm), timeout=180)
    run = only_run()
    assert (run["status"], run["attempts"], run["steps"]) == ("succeeded", 2, 20)
    assert (run["slurm_job_id"], run["slurm_nodes"]) == ("1", "localhost")
    found = distlog.load().findings
    assert {finding.attempt for finding in found} == {0}
    assert "Slurm restarted the job" in told(found[0]) and found[0].severity == "warning"
    assert any("from outside by SIGTERM" in finding.summary for finding in found)


def test_torchx_submits_the_component(slurm):
    command = ["run", "-s", "slurm", "--workspace", "", "-cfg", "partition=main", "distlog.ddp"]
    options = ["-j", "1x2", "--cpu", 2, "--memMB", 1, "--exit_seconds", 60, "--name", "trial"]
    # Its exit code is that of a query to `sacct`, for which this Slurm has no database.
    slurm.start(BIN / "torchx", *command, *options, "--script", JOB, "nothing", DISTLOG=None).wait(
        None
    )
    until(lambda: not state(slurm))
    run = only_run()
    assert (run["name"], run["status"], run["slurm_job_id"]) == ("trial", "succeeded", "1")
    assert (run["world_size"], run["steps"], alarms(distlog.load())) == (2, 20, [])
