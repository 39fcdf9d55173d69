"""Marks the start and the end of a recording process, and ends a job that has no agent."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import threading

from distlog.events.job import NO_LAUNCHER, SPAWN, End, Finish, Process
from distlog.recording.guard import guarded
from distlog.recording.notices import say, unmerged_notice
from distlog.recording.place import CHILD, LAUNCHER, RANK, Place, inherited
from distlog.recording.recorder import active
from distlog.runtime import uploading
from distlog.runtime.launcher import start_event
from distlog.runtime.processes import own_command, own_environment

_forked_outside_a_job = False


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _after_fork()  # init() came after it
    active().on_open.append(_start)
    # This one runs before other threads are joined, and also in multiprocessing's forked children.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
    atexit.register(_exit)


def _after_fork() -> None:
    global _forked_outside_a_job
    _forked_outside_a_job = inherited() is None


@guarded
def _start() -> None:
    recorder = active()
    assert recorder.place
    if recorder.place.role != LAUNCHER:
        is_child = recorder.place.role == CHILD
        recorder.emit(Process(host=socket.gethostname(), pid=os.getpid(), child=is_child))
    if (recorder.place.launcher, recorder.place.role) == (NO_LAUNCHER, RANK):
        recorder.emit(start_event(NO_LAUNCHER, recorder.place.world_size))
    uploading.start_without_agent(recorder.place)


@guarded
def flush() -> None:
    recorder = active()
    for callback in recorder.on_finish:
        callback()
    if recorder.spool:
        recorder.steps.flush()


@guarded
def _finish() -> None:
    recorder = active()
    recorder.recover_from_deletion()
    flush()
    if recorder.spool and recorder.place and recorder.place.role == RANK:
        recorder.emit(Finish(phase=recorder.state().phase))
        recorder.report_dropped()
        # Ranks that a script forks by hand skip atexit, and no parent ends their job.
        if _forked_outside_a_job and recorder.place.world_size > 1:
            atexit.unregister(_exit)
            _exit()


@guarded
def _exit() -> None:
    flush()
    place = active().place
    if not place or not place.run.is_dir():
        return
    with uploading.ending_without_agent(place, speaks_for_job(place)):
        if speaks_for_job(place):
            _wrap_up(place)


def _wrap_up(place: Place) -> None:
    active().emit(End())
    # In a process of its own, so that the merge never takes the training process's memory.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    try:
        subprocess.run(
            own_command("distlog.runtime.wrap_up"),
            env=own_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            timeout=place.settings.exit_seconds * 0.9,
            check=False,
        )
    except subprocess.TimeoutExpired:
        say(unmerged_notice(place.run))


def speaks_for_job(place: Place) -> bool:
    """Where there is no agent to do so."""
    speakers = (NO_LAUNCHER, RANK, 0), (SPAWN, LAUNCHER, None)
    return (place.launcher, place.role, place.rank) in speakers
