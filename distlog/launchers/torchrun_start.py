"""Leaves a run where torchrun gives up before it has started a rank, as at the rendezvous."""

import atexit
from typing import Any

from msgspec.structs import replace

from distlog.events.job import End, LaunchFailure
from distlog.launchers import naming, reports, setting_checks, torchrun
from distlog.recording import place as places
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, arguments_of, wrap
from distlog.recording.place import Place
from distlog.recording.recorder import claim_staging, open_spool
from distlog.shutdown import without_node
from distlog.store import layout

_arrived: dict[object, str] = {}  # the host of each node that was seen at a c10d rendezvous


def _attach_launcher(module: Any) -> None:
    wrap(module, "launch_agent", _wrap_launch)


def _attach_command(module: Any) -> None:
    wrap(module, "config_from_args", _wrap_config)


def _attach_rendezvous(module: Any) -> None:
    # A node takes itself off the list when it gives up, so the last list is not the longest.
    wrap(module._BackendRendezvousStateHolder, "sync", after(_note_arrivals))


def _note_arrivals(result: object, holder: Any, *args: Any, **kwargs: Any) -> None:
    _arrived.update({node: node.addr for node in holder.state.participants})


def _wrap_launch(original: Any) -> Any:
    def launch_agent(*args: Any, **kwargs: Any) -> Any:
        runs_before = torchrun.agents.runs_opened
        _arrived.clear()
        try:
            return original(*args, **kwargs)
        except Exception as error:
            has_no_run = torchrun.agents.runs_opened == runs_before
            if has_no_run and not torchrun.INTEGRATION.is_disabled:
                _record_of_agent(error, arguments_of(original, args, kwargs))
            raise

    return launch_agent


def _wrap_config(original: Any) -> Any:
    def config_from_args(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            _record_of_options(error, *args[:1])
            raise

    return config_from_args


@guarded
def _record_of_options(error: Exception, options: Any) -> None:
    """Records options that torchrun refused, such as --nproc-per-node=gpu with no working GPU."""
    command = [options.training_script, *options.training_script_args]
    _record(reports.launch_failure(error, nodes=1, ranks_per_node=1), command)


@guarded
def _record_of_agent(error: Exception, arguments: dict[str, Any]) -> None:
    config = arguments["config"]
    failure = reports.launch_failure(error, config.min_nodes, config.nproc_per_node)
    failure.node = config.rdzv_configs.get("rank") if config.rdzv_backend == "static" else None
    failure.arrived = sorted(_arrived.values())
    _record(failure, [str(arguments["entrypoint"]), *map(str, arguments["args"])])


def _record(failure: LaunchFailure, command: list[str]) -> None:
    settings = setting_checks.read()[0]
    identity, attempt = naming.of_job(settings, command)
    place = Place(
        settings=settings,
        identity=identity,
        folder=layout.new_folder(),
        launcher=torchrun.LAUNCHER.name,
        abilities=replace(torchrun.LAUNCHER.abilities, runs_node_process=False),
        role=places.LAUNCHER,
        attempt=attempt,
        world_size=failure.nodes * failure.ranks_per_node,
    ).staged()
    lock = claim_staging(place)
    reports.create_run(place)
    spool = open_spool(place)
    for event in (reports.start_event(place), failure, End()):
        spool.emit(event)
    without_node.start(place)
    atexit.register(_finish, place, lock)  # below torchrun's own report


@guarded
def _finish(place: Place, staging_lock: object) -> None:
    without_node.finish(place)


INTEGRATION = Integration(
    "launchers.torchrun_start",
    {
        "torch.distributed.launcher.api": _attach_launcher,
        "torch.distributed.run": _attach_command,
        "torch.distributed.elastic.rendezvous.dynamic_rendezvous": _attach_rendezvous,
    },
)
