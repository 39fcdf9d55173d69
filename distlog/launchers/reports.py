"""What any launcher records about its ranks: torchrun's agent, `mp.spawn` or `run_ranks`."""

import os
import re
import signal
import sys
from pathlib import Path

import msgspec

from distlog.events.job import Exit, Start
from distlog.events.secrets import redact_command
from distlog.integrations.process import setup
from distlog.interruptions import ignoring
from distlog.launchers import aborts
from distlog.recording.patching import OUR_FILES
from distlog.recording.place import Place
from distlog.store import layout, progress, unfinished
from distlog.store.files import replace_file

_FAULT_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_NEWEST_SEGMENTS = 8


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
    )


def tell_launcher(place: Place) -> None:
    """For a rank whose process group gave it another rank or run than its launcher did."""
    if place.scratch:
        with ignoring(OSError):
            Path(place.scratch, str(os.getpid())).write_bytes(msgspec.json.encode(place))


def told_by_rank(launcher: Place, pid: int) -> Place | None:
    with ignoring(OSError):
        return msgspec.json.decode(Path(launcher.scratch or "", str(pid)).read_bytes(), type=Place)
    return None


def exit_event(place: Place, rank: int, code: int | None, stopped_by_launcher: bool) -> Exit:
    """Takes along what the rank left outside its spool, since only spools are shipped."""
    own = f"a{place.attempt}-r{rank}-"
    event = Exit(rank=rank, code=code, stopped_by_launcher=stopped_by_launcher)
    with ignoring(OSError):
        for name, content in unfinished.segments_for(place.spools, own + "*").items():
            replace_file(place.spools / name, content)
    states = progress.read_states(place.spools, own + "*", with_ledger=True)
    if writer := progress.latest_by_rank(states, place.attempt).get(rank):
        event.state, event.writer = states[writer], writer.name
        fault = place.spools / (writer.name + progress.FAULT_SUFFIX)
        if fault.exists():
            last_dump = fault.read_text(errors="replace").rpartition("most recent call first")[2]
            frames = _FAULT_FRAME.findall(last_dump)
            event.fault_stack = [
                f"{file}:{line} in {name}"
                for file, line, name in reversed(frames)
                if not file.startswith(OUR_FILES)
            ]
    if code == -signal.SIGABRT:
        event.abort_message = aborts.message_on_console(rank)
    newest = sorted(layout.segments(place.spools, own), key=lambda segment: segment.modified)
    last = {(segment.writer, segment.lane): segment for segment in newest[-_NEWEST_SEGMENTS:]}
    event.segment_bytes = {segment.name: segment.size for segment in last.values()}
    return event
