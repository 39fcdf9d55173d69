"""Ends a job that has no node process. The process that looks after a folder of spools does so."""

import sys
from collections.abc import Callable

from distlog.interruptions import ignoring
from distlog.recording.notices import say, unmerged_notice
from distlog.recording.place import Place
from distlog.shutdown.child_process import ChildProcess
from distlog.shutdown.copying import Copying
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.uploading import Uploading

_uploading = Uploading()
_copying: dict[str, Copying] = {}  # by folder: a forked child may open a run of its own


def start(place: Place) -> None:
    _uploading.start(place, lead=place.speaks_for_job)
    if place.folder not in _copying:
        _copying[place.folder] = Copying(place)


def keep_alive() -> None:
    for copying in _copying.values():
        copying.keep_alive()


def finish(place: Place, stop_watcher: Callable[[], object] = lambda: None) -> None:
    deadline = Deadline.from_now(place.settings.exit_seconds)
    _uploading.hurry()
    wrap_up = None
    if place.speaks_for_job:
        for stream in (sys.stdout, sys.stderr):  # so that our lines come last
            with ignoring(Exception):
                stream.flush()
        # In a process of its own, so that the merge never takes the training process's memory.
        # As an orphan, since a scheduler may kill this rank's tree once another rank has failed.
        wrap_up = ChildProcess(
            "distlog.shutdown.wrap_up", place, deadline=deadline, as_orphan=place.has_watcher
        )
    stop_watcher()  # until now it would have given the verdict
    if wrap_up and wrap_up.result(deadline.for_last_words) is None:
        say(unmerged_notice(place.home))
    lines = _uploading.finish(deadline.for_copies, place.speaks_for_job)
    if copying := _copying.pop(place.folder, None):
        lines += copying.finish(place, deadline)
    say("\n".join(lines))
