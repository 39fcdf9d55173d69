"""Works out which run and rank a process belongs to. It does so late, as RANK may be set late."""

import os
import sys
from typing import Any

from msgspec.structs import replace

from distlog.launchers import all_launchers, naming, plain, reports
from distlog.launchers.launcher import Launcher, number_from
from distlog.recording import place
from distlog.recording.guard import guarded
from distlog.recording.place import CHILD, LAUNCHER, RANK, Place
from distlog.recording.recorder import active
from distlog.settings import Settings
from distlog.store import layout

_forked = False
_agreed = False


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    active().on_group_made.append(_join)


def _after_fork() -> None:
    global _forked, _agreed
    _forked, _agreed = True, False
    active().reset()


def rank_given_by(parent: Place | None) -> int | None:
    """This process's rank, if the process that published `parent` launched it as one."""
    if parent and parent.role == LAUNCHER:
        return all_launchers()[parent.launcher].find_rank()
    return None


def belongs_to_job() -> bool:
    parent = place.inherited()
    if parent and parent.role == LAUNCHER:
        return rank_given_by(parent) is not None
    # DataLoader workers do. A tool that a rank runs does not, until it records something itself.
    is_multiprocessing_child = _forked or "--multiprocessing-fork" in sys.orig_argv
    return bool(parent) and is_multiprocessing_child


def locate(settings: Settings) -> Place:
    if parent := place.inherited():
        rank = rank_given_by(parent)
        return (
            replace(parent, role=CHILD) if rank is None else replace(parent, role=RANK, rank=rank)
        )
    launcher = _launcher_outside_distlog()
    rank = launcher.find_rank() or 0
    return Place(
        settings=settings,
        identity=naming.new_identity(settings, ["python", *sys.argv]),
        folder=layout.new_folder(),
        launcher=launcher.name,
        abilities=launcher.abilities,
        role=RANK,
        attempt=number_from("TORCHELASTIC_RESTART_COUNT") or 0,
        rank=rank,
        world_size=max(number_from("WORLD_SIZE") or 1, rank + 1),
    ).staged()


def _launcher_outside_distlog() -> Launcher:
    """Such a one leaves no place to inherit, and is known by its variables."""
    for launcher in all_launchers().values():
        is_candidate = not launcher.abilities.sees_exit_codes and launcher is not plain.LAUNCHER
        if is_candidate and launcher.find_rank() is not None:
            return launcher
    return plain.LAUNCHER


@guarded
def _join(c10d: Any) -> None:
    """The first process group tells a process its true rank, and its peers."""
    global _agreed
    here, group = active().where(), c10d._get_default_group()
    is_settled = here.abilities.names_the_run and here.role == RANK
    if _agreed or is_settled or c10d.get_backend(group) == "fake":
        return
    _agreed = True
    here = replace(here, role=RANK, rank=group.rank(), world_size=group.size())
    if not here.abilities.names_the_run:
        here = replace(here, identity=naming.agree(c10d._get_default_store(), "run", here.identity))
    active().move(here)
    reports.tell_launcher(here)
