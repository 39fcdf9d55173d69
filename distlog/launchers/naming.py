"""Names a run, and has its processes agree on the name."""

import time
from pathlib import Path
from typing import Any

import msgspec

from distlog.launchers import requeueing, slurm
from distlog.settings import Settings
from distlog.store import layout
from distlog.store.layout import Identity


def _script_name(command: list[str]) -> str:
    """Returns 'train' for `python train.py` and for `python -m pkg.train`."""
    words = [word for word in command if word not in ("-u", "-m")]
    if len(words) > 1 and Path(words[0]).name.startswith("python"):
        words = words[1:]
    name = Path(words[0]).name.removesuffix(".py").rpartition(".")[2] if words else ""
    return "python" if not name or name.startswith("-") else name


def new_identity(settings: Settings, command: list[str]) -> Identity:
    name = settings.name or _script_name(command)
    return Identity.new(name.encode(errors="replace").decode())


def of_job(settings: Settings, command: list[str]) -> tuple[Identity, int]:
    """Returns a launcher's run and next attempt. A requeued job goes on with its earlier run."""
    identity, is_earlier = _in_slurm_job(settings, command)
    last = requeueing.last_attempt(Path(settings.dir, identity.id)) if is_earlier else None
    return identity, 0 if last is None else last + 1


def of_task(settings: Settings, command: list[str], launch: str = "") -> tuple[Identity, int]:
    """Returns one rank's run and attempt. The ranks of one `launch` all derive one run."""
    (identity, is_earlier), job = _in_slurm_job(settings, command), slurm.job()
    if job and launch and not is_earlier:
        stamp = "%Y%m%d-%H%M%S" if job.started else "%Y%m%d-000000"
        stamp = time.strftime(stamp, time.localtime(job.started))
        identity.id = stamp + identity.id[len(stamp) : -4] + requeueing.digest(launch)
    return identity, job.restarts if job else 0


def _in_slurm_job(settings: Settings, command: list[str]) -> tuple[Identity, bool]:
    """Returns the run, and whether it is an earlier one."""
    identity = new_identity(settings, command)
    if job := slurm.job():
        label = requeueing.label(identity.name, job.id, command)
        if job.restarts and (earlier := requeueing.earlier_run(settings.dir, label)):
            return earlier, True
        identity.id = layout.new_run_id(label)
    return identity, False


def agree(store: Any, key: str, proposed: Identity) -> Identity:
    """The first to ask names the run, so nobody waits for a peer that has distlog off."""
    first = store.compare_set(f"distlog/{key}", "", msgspec.json.encode(proposed).decode())
    agreed = msgspec.json.decode(first, type=Identity)
    return agreed if layout.RUN_ID.fullmatch(agreed.id) else proposed
