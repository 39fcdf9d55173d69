"""Marks the start and the end of a recording process, and ends a job that has no agent."""

import atexit
import os
import socket
import sys
import threading

import msgspec

from distlog.events.job import Process
from distlog.launchers import rank_end, reports, watcher
from distlog.recording.guard import guarded
from distlog.recording.place import CHILD, LAUNCHER, inherited
from distlog.recording.recorder import active
from distlog.shutdown import without_node


class _Origin(msgspec.Struct):
    is_forked: bool = False
    is_forked_outside_a_job: bool = False


_origin = _Origin()


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _after_fork()  # init() came after it
    active().on_open.append(_start)
    active().on_tick.extend([without_node.keep_alive, watcher.keep_alive])
    # This one runs before other threads are joined, and also in multiprocessing's forked children.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
    atexit.register(rank_end.close)


def _after_fork() -> None:
    _origin.is_forked, _origin.is_forked_outside_a_job = True, inherited() is None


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
def _finish() -> None:
    place = active().place if rank_end.finish() else None
    # Ranks that a script forks by hand skip atexit, and no parent ends their job.
    if place and _origin.is_forked_outside_a_job and place.world_size > 1:
        atexit.unregister(rank_end.close)
        rank_end.close()
    elif _origin.is_forked:
        watcher.stop()
