"""Works out which run and rank a process belongs to. It does so late, as RANK may be set late."""

import os
import sys
import time
from typing import Any

import msgspec
from msgspec.structs import replace

from distlog.launchers import all_launchers, naming, plain, reports, watcher
from distlog.launchers.launcher import Launcher, number_from
from distlog.recording import place
from distlog.recording.guard import guarded
from distlog.recording.place import CHILD, LAUNCHER, RANK, Place
from distlog.recording.process_start import process_age
from distlog.recording.recorder import active
from distlog.settings import Settings
from distlog.store import layout
from distlog.store.layout import Identity


class _Process(msgspec.Struct):
    is_forked: bool = False
    has_joined_group: bool = False


_process = _Process()


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    active().on_group_made.append(_join)


def _after_fork() -> None:
    _process.is_forked, _process.has_joined_group = True, False
    active().reset()


def rank_given_by(parent: Place | None) -> int | None:
    """Returns this process's rank, if the process that published `parent` launched it as one."""
    if parent and parent.role == LAUNCHER:
        return all_launchers()[parent.launcher].find_rank()
    return None


def belongs_to_job() -> bool:
    parent = place.inherited()
    if parent and parent.role == LAUNCHER:
        return rank_given_by(parent) is not None
    # DataLoader workers do. A tool that a rank runs does not, until it records something itself.
    is_multiprocessing_child = _process.is_forked or "--multiprocessing-fork" in sys.orig_argv
    return bool(parent) and is_multiprocessing_child


def locate(settings: Settings) -> Place:
    if parent := place.inherited():
        rank = rank_given_by(parent)
        return replace(parent, role=CHILD) if rank is None else parent.of_rank(rank)
    launcher = _launcher_outside_distlog()
    rank, tasks = launcher.find_rank() or 0, launcher.find_size() or 1
    launch = launcher.find_launch()  # so that ranks which fail before they meet leave one run
    if tasks > 1:
        identity, attempt = naming.of_task(settings, _command(), launch)
    else:
        identity, attempt = naming.of_job(settings, _command())
    return Place(
        settings=settings,
        identity=_since_process_start(identity),
        folder=layout.new_folder(),
        launcher=launcher.name,
        abilities=launcher.abilities,
        role=RANK,
        attempt=attempt + (number_from("TORCHELASTIC_RESTART_COUNT") or 0),
        rank=rank,
        world_size=max(number_from("WORLD_SIZE") or tasks, rank + 1),
        has_watcher=True,
        is_presumed=tasks > 1 and bool(launch),
    ).staged()


def _command() -> list[str]:
    return ["python", *sys.argv]


def _since_process_start(identity: Identity) -> Identity:
    """A process with no launcher may have run for long before it opens its record."""
    return replace(identity, created=min(identity.created, time.time() - process_age()))


def _launcher_outside_distlog() -> Launcher:
    """Recognises a launcher by its variables, since one without distlog publishes no place."""
    for launcher in all_launchers().values():
        is_candidate = not launcher.abilities.sees_exit_codes and launcher is not plain.LAUNCHER
        if is_candidate and launcher.find_rank() is not None:
            return launcher
    return plain.LAUNCHER


@guarded
def _join(c10d: Any) -> None:
    """The first process group tells a process its true rank, and its peers."""
    here, group = active().where(), c10d._get_default_group()
    if _process.has_joined_group or c10d.get_backend(group) == "fake":
        return
    _process.has_joined_group = True
    if not (here.abilities.names_the_run and here.role == RANK):
        here = _as_in_group(here, group, c10d._get_default_store())
        active().move(here)
        reports.tell_launcher(here)
    if here.has_watcher and not active().silenced:
        if group.size() > 1 and not watcher.INTEGRATION.is_disabled:
            watcher.start()
        else:
            active().move(replace(here, has_watcher=False))


def _as_in_group(here: Place, group: Any, store: Any) -> Place:
    identity = here.identity
    if here.is_presumed:  # the scheduler's tasks may form several groups, or one after another
        identity = _since_process_start(naming.of_task(here.settings, _command())[0])
    if not here.abilities.names_the_run:
        identity = naming.agree(store, "run", identity)
    rank, size = group.rank(), group.size()
    return replace(
        here, identity=identity, role=RANK, rank=rank, world_size=size, is_presumed=False
    )
