"""Asks Slurm, once at a job's end, whether it is ending the job and why."""

import os
import subprocess

from distlog.events.job import SlurmStop
from distlog.interruptions import ignoring

_CAUSES = {"TIMEOUT": "time limit", "PREEMPTED": "preemption"}


def ask(is_job_alive: bool, seconds: float) -> SlurmStop | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        return None
    # SQUEUE_* variables hold the user's own filters.
    variables = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %T %r"]
    with ignoring(OSError, subprocess.SubprocessError):
        answer = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
        return stop_in(answer.stdout.decode(errors="replace"), job, is_job_alive)
    return None


def stop_in(answer: str, job: str, is_job_alive: bool) -> SlurmStop | None:
    """A job is COMPLETING for as long as Slurm is ending it, and also once its tasks have ended.

    A process that is alive after that is not the job's, and has only inherited its variables.
    """
    rows = [line.split(maxsplit=2) for line in answer.splitlines()]
    # An array's own id lists all of its jobs.
    for _, state, reason in (row for row in rows if len(row) == 3 and row[0] == job):
        if state == "COMPLETING" and reason == "TimeLimit":
            return SlurmStop(cause="time limit")
        if state == "COMPLETING" and is_job_alive:
            return SlurmStop()
        if state in _CAUSES and not is_job_alive:
            return SlurmStop(cause=_CAUSES[state])
    return None
