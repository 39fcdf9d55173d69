"""Under Lightning and Fabric, a node's first rank runs the script again for each other one."""

import os
from typing import Any

from msgspec.structs import replace

from distlog.events.job import Abilities, Exit, Stopped
from distlog.integrations.frameworks.lightning import in_both_packages
from distlog.launchers import reports
from distlog.launchers.launcher import Launcher, number_from
from distlog.recording import place
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.recorder import active

_MODULE = "strategies.launchers.subprocess_script"
_FABRIC = (f"lightning.fabric.{_MODULE}", f"lightning_fabric.{_MODULE}")
# The ranks' processes until their exits are recorded, by their parent's pid and then by rank.
_started: dict[int, dict[int, Any]] = {}


def _find_rank() -> int | None:
    """The place that the children inherit has the rank of the process that starts them."""
    parent, local = place.inherited(), number_from("LOCAL_RANK")
    if parent and parent.launcher == LAUNCHER.name and local:
        return (parent.rank or 0) + local
    return None


LAUNCHER = Launcher("lightning", Abilities(), _find_rank)


def _attach_trainer(module: Any) -> None:
    wrap(module._SubprocessScriptLauncher, "_call_children_scripts", _wrap_start)


def _attach_fabric(module: Any) -> None:
    _attach_trainer(module)
    wrap(module._ChildProcessObserver, "_terminate_all", before(_before_killing_all))
    active().on_finish.append(_record_exits)


def _attach_signals(module: Any) -> None:
    wrap(module._SignalConnector, "_sigterm_notifier_fn", before(_note_sigterm))


def _wrap_start(original: Any) -> Any:
    def call_children_scripts(*args: Any, **kwargs: Any) -> Any:
        is_ours = _become_first_rank(*args[:1])
        try:
            return original(*args, **kwargs)
        finally:
            if is_ours:
                _remember(*args[:1])

    return call_children_scripts


@guarded
def _become_first_rank(launcher: Any) -> bool:
    recorder = active()
    was_open, before = recorder.place is not None, recorder.where()
    if not before.is_own_launcher or launcher.num_processes == 1 or recorder.silenced:
        return False
    here = replace(
        before,
        launcher=LAUNCHER.name,
        abilities=LAUNCHER.abilities,
        rank=launcher.cluster_environment.node_rank() * launcher.num_processes,
        world_size=launcher.num_processes * launcher.num_nodes,
    )
    recorder.move(here)
    if was_open:
        recorder.emit(reports.start_event(here))
    replace(here, role=place.LAUNCHER).publish()
    return True


@guarded
def _remember(launcher: Any) -> None:
    here = active().where()
    here.publish()  # what this rank starts from now on is its child
    children = _started.setdefault(os.getpid(), {})
    children.update(enumerate(launcher.procs, start=(here.rank or 0) + 1))


@guarded
def _record_exits() -> None:
    children = _started.get(os.getpid(), {})  # a forked child has none
    for rank, process in list(children.items()):
        if process.poll():
            active().emit(Exit(rank=rank, code=children.pop(rank).returncode))


def _before_killing_all(*args: Any, **kwargs: Any) -> None:
    """A child has failed, and Lightning is about to send SIGKILL to the others and to itself."""
    _record_exits()
    if (children := _started.get(os.getpid())) is not None:
        alive = [rank for rank, process in children.items() if process.returncode is None]
        for rank in [active().where().rank or 0, *alive]:
            active().emit(Exit(rank=rank, stopped_by_launcher=True))


def _note_sigterm(*args: Any, **kwargs: Any) -> None:
    """Lightning's handler ends the rank with 0, and no agent is there to see the signal."""
    here = active().place
    if here and here.is_own_launcher:
        active().emit(Stopped(signal="SIGTERM", first_rank=here.rank or 0))


INTEGRATION = Integration(
    "launchers.lightning",
    {
        in_both_packages(_MODULE): _attach_trainer,
        _FABRIC: _attach_fabric,
        in_both_packages("trainer.connectors.signal_connector"): _attach_signals,
    },
)
