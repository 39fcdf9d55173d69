"""Marks the start and the end of a recording process, and ends a job that has no agent."""

import atexit
import os
import socket
import sys
import threading

from distlog.events.job import End, Finish, Process
from distlog.launchers import reports
from distlog.recording.guard import guarded
from distlog.recording.place import CHILD, LAUNCHER, RANK, inherited
from distlog.recording.recorder import active
from distlog.shutdown import without_node

_forked_outside_a_job = False


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _after_fork()  # init() came after it
    active().on_open.append(_start)
    active().on_tick.append(without_node.keep_alive)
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
    if recorder.place.is_own_launcher:
        recorder.emit(reports.start_event(recorder.place))
    if recorder.place.looks_after_folder:
        without_node.start(recorder.place)


@guarded
def flush() -> None:
    recorder = active()
    for callback in recorder.on_finish:
        callback()
    if recorder.spool:
        recorder.metrics.flush()
        recorder.steps.flush()


@guarded
def _finish() -> None:
    recorder = active()
    recorder.recover_lost_files()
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
    if place and place.looks_after_folder and place.run.is_dir():
        if place.speaks_for_job:
            active().emit(End())
        without_node.finish(place)
        if place.staging and not place.run.is_dir():  # all is copied, and the disk answers
            active().leave_staging()
