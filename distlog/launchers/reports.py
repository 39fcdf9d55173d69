"""Makes the events that any launcher records: torchrun's agent, `mp.spawn` or `run_ranks`."""

import functools
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

import msgspec

from distlog.events.job import Exit, LaunchFailure, Start
from distlog.events.secrets import redact_command
from distlog.integrations.process import setup
from distlog.interruptions import ignoring, pass_on
from distlog.launchers import aborts, slurm
from distlog.node import remains
from distlog.recording.patching import OUR_FILES
from distlog.recording.place import Place
from distlog.recording.recorder import warn_unwritable
from distlog.store import layout
from distlog.store.ledger_copies import StoredLedgers


def start_event(place: Place) -> Start:
    command = sys.orig_argv
    if len(command) > 1 and os.path.basename(command[1]) == "torchrun":
        command = command[1:]
    return Start(
        launcher=place.launcher,
        abilities=place.abilities,
        command=redact_command([os.path.basename(command[0]), *command[1:]]),
        cwd=os.getcwd(),
        world_size=place.world_size,
        versions=setup.versions(),
        environment=setup.environment(),
        slurm=slurm.job(),
    )


def tell_launcher(place: Place) -> None:
    """Leaves the launcher this rank's place, since its process group may have changed it."""
    if place.scratch:
        with ignoring(OSError):
            Path(place.scratch, str(os.getpid())).write_bytes(msgspec.json.encode(place))


def told_by_rank(launcher: Place, pid: int) -> Place | None:
    with ignoring(OSError):
        return msgspec.json.decode(Path(launcher.scratch or "", str(pid)).read_bytes(), type=Place)
    return None


def exit_event(place: Place, rank: int, code: int | None, stopped_by_launcher: bool) -> Exit:
    event = remains.exit_event(place, rank, code)
    event.stopped_by_launcher = stopped_by_launcher
    if code == -signal.SIGABRT:
        event.abort_message = aborts.message_on_console(rank)
    return _stored_ledgers(place.spools, place.attempt).fold(event)


@functools.lru_cache(1)
def _stored_ledgers(spools: Path, attempt: int) -> StoredLedgers:
    """Starts anew for each run and attempt, since an exit may refer only to its attempt's."""
    return StoredLedgers()


def launch_failure(error: Exception, nodes: int, ranks_per_node: int) -> LaunchFailure:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(OUR_FILES)]
    cause = error.__cause__
    return LaunchFailure(
        type=type(error).__name__,
        message=f"{error} The first exception in the chain was {type(cause).__name__}: {cause}"
        if cause
        else str(error),
        traceback="".join(report.format()),
        host=socket.gethostname(),
        nodes=nodes,
        ranks_per_node=ranks_per_node,
    )


def create_run(place: Place) -> None:
    try:
        layout.create_run(place.run, place.identity)
    except OSError as error:
        pass_on(error)
        warn_unwritable(place, error)
