"""Covers plain `python`, and any launcher that only sets a variable for each rank."""

from distlog.events.job import NO_LAUNCHER, Abilities
from distlog.launchers.launcher import Launcher, number_from


def _find_rank() -> int:
    return number_from("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK") or 0


def _find_size() -> int | None:
    return number_from("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")


LAUNCHER = Launcher(NO_LAUNCHER, Abilities(), _find_rank, _find_size)
