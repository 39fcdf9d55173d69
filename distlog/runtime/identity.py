"""Works out which run and rank a process belongs to. It does so late, as RANK may be set late."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from distlog.events.job import NO_LAUNCHER, SPAWN, TORCHRUN, ProcessGroup
from distlog.integrations import collectives
from distlog.recording import place
from distlog.recording.guard import guarded
from distlog.recording.patching import when_imported, wrap
from distlog.recording.place import CHILD, LAUNCHER, RANK, Place
from distlog.recording.recorder import active
from distlog.settings import Settings
from distlog.store import layout
from distlog.store.layout import Identity

_forked = False
_agreed = False


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    when_imported("torch.distributed.distributed_c10d", _attach)


def _after_fork() -> None:
    global _forked, _agreed
    _forked, _agreed = True, False
    active().reset()


def _number(*names: str, default: int) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


def _is_multiprocessing_child() -> bool:
    return _forked or "--multiprocessing-fork" in sys.orig_argv


def is_started_by_torchrun() -> bool:
    """Under --run-path this is true only later, once the worker has been given its variables."""
    parent = place.inherited()
    return bool(parent and parent.launcher == TORCHRUN and "TORCHELASTIC_RUN_ID" in os.environ)


def belongs_to_job() -> bool:
    parent = place.inherited()
    if parent and parent.role == LAUNCHER:
        return is_started_by_torchrun()
    # DataLoader workers do. A tool that a rank runs does not, until it records something itself.
    return bool(parent) and _is_multiprocessing_child()


def script_name(command: list[str]) -> str:
    """'train' for `python train.py` and for `python -m pkg.train`."""
    words = [word for word in command if word not in ("-u", "-m")]
    if len(words) > 1 and Path(words[0]).name.startswith("python"):
        words = words[1:]
    name = Path(words[0]).name.removesuffix(".py").rpartition(".")[2] if words else ""
    return "python" if not name or name.startswith("-") else name


def new_identity(settings: Settings, command: list[str]) -> Identity:
    name = settings.name or script_name(command)
    return Identity.new(name.encode(errors="replace").decode())


def locate(settings: Settings) -> Place:
    parent = place.inherited()
    if parent and parent.role == LAUNCHER and is_started_by_torchrun():
        return replace(parent, role=RANK, rank=_number("RANK", default=0))
    if parent:
        return replace(parent, role=CHILD)
    rank = _number("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", default=0)
    return Place(
        settings=settings,
        identity=new_identity(settings, ["python", *sys.argv]),
        folder=layout.new_folder(),
        launcher=NO_LAUNCHER,
        role=RANK,
        attempt=_number("TORCHELASTIC_RESTART_COUNT", default=0),
        rank=rank,
        world_size=max(_number("WORLD_SIZE", default=1), rank + 1),
    )


def _attach(c10d: Any) -> None:
    def wrapper(original: Any) -> Any:
        def update_default_group(group: Any) -> None:
            original(group)
            if group is not None:
                _join(c10d, group)

        return update_default_group

    # Inside init_process_group, so it is reached however the script imported that.
    wrap(c10d, "_update_default_pg", wrapper)
    if c10d.is_initialized():
        _join(c10d, c10d._get_default_group())


@guarded
def _join(c10d: Any, group: Any) -> None:
    global _agreed
    recorder = active()
    here = recorder.place or locate(recorder.settings)
    backend = str(c10d.get_backend(group))
    if not _agreed and backend != "fake" and (here.launcher, here.role) != (TORCHRUN, RANK):
        _agreed = True
        here = replace(here, role=RANK, rank=group.rank(), world_size=group.size())
        if here.launcher != TORCHRUN:
            here = replace(here, identity=agree(c10d._get_default_store(), "run", here.identity))
        recorder.move(here)
        if here.launcher == SPAWN and here.scratch:
            with contextlib.suppress(OSError):
                Path(here.scratch, str(os.getpid())).write_bytes(msgspec.json.encode(here))
    collectives.track(backend)
    recorder.emit(ProcessGroup(backend=backend, world_size=group.size()))


def agree(store: Any, key: str, mine: Identity) -> Identity:
    """The first to ask names the run, so nobody waits for a peer that has distlog off."""
    first = store.compare_set(f"distlog/{key}", "", msgspec.json.encode(mine).decode())
    agreed = msgspec.json.decode(first, type=Identity)
    return agreed if layout.RUN_ID.fullmatch(agreed.id) else mine
