"""Recognises the ranks that `srun` starts, and the Slurm job that any launcher runs in."""

import os

from distlog.events.job import Abilities, SlurmJob
from distlog.launchers.launcher import Launcher, number_from


def job() -> SlurmJob | None:
    if (number := number_from("SLURM_JOB_ID")) is None:
        return None
    return SlurmJob(
        id=str(number),
        nodes=os.environ.get("SLURM_JOB_NODELIST", ""),
        restarts=number_from("SLURM_RESTART_COUNT") or 0,
        started=number_from("SLURM_JOB_START_TIME"),  # both from Slurm 23.02
        ends=number_from("SLURM_JOB_END_TIME"),
    )


def _find_rank() -> int | None:
    """A batch script has SLURM_PROCID too, and so have the ranks of a launcher that srun starts."""
    task = number_from("SLURM_PROCID")
    has_own_rank = "TORCHELASTIC_RUN_ID" in os.environ or number_from("RANK") not in (None, task)
    return task if _find_size() and not has_own_rank else None


def _find_size() -> int | None:
    return number_from("SLURM_STEP_NUM_TASKS")


def _find_launch() -> str:
    """A job's steps are numbered anew when it is requeued, but each srun has a port of its own."""
    names = ("STEP_ID", "RESTART_COUNT", "LAUNCH_NODE_IPADDR", "SRUN_COMM_PORT")
    return " ".join(os.environ.get(f"SLURM_{name}", "") for name in names)


LAUNCHER = Launcher("srun", Abilities(), _find_rank, _find_size, _find_launch)
