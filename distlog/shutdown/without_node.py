"""Ends a job that has no node process. The process that looks after a folder of spools does so."""

import sys
from collections import defaultdict
from collections.abc import Callable

from distlog.interruptions import ignoring
from distlog.recording.notices import say, unmerged_notice
from distlog.recording.place import Place
from distlog.shutdown.child_process import Request
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.ending import JobEnd
from distlog.shutdown.supervisor import Supervisor

_endings: dict[str, JobEnd] = defaultdict(JobEnd)  # by folder: a forked child may open its own


def start(place: Place) -> None:
    _endings[place.folder].start_uploader(place, lead=place.speaks_for_job)
    _endings[place.folder].start_copier(place)


def keep_alive() -> None:
    for ending in list(_endings.values()):
        ending.keep_alive()


def finish(place: Place, stop_watcher: Callable[[], object] = lambda: None) -> None:
    deadline = Deadline.from_now(place.settings.exit_seconds)

    def conclude() -> str:
        """The merge process says its lines itself, so none are left to return."""
        merge = _start_merge(place, deadline) if place.speaks_for_job else None
        stop_watcher()  # until now it would have given the verdict
        if merge and merge.result(deadline.for_last_words) is None:
            say(unmerged_notice(place.home))
        return ""

    ending = _endings.pop(place.folder, JobEnd())
    say(ending.finish(place, place.speaks_for_job, deadline, conclude))


def _start_merge(place: Place, deadline: Deadline) -> Supervisor:
    """The merge has a process of its own, so that it never takes the training process's memory."""
    for stream in (sys.stdout, sys.stderr):  # so that our lines come last
        with ignoring(Exception):
            stream.flush()
    # A scheduler may kill this rank's tree once another rank has failed, but an orphan lives on.
    merge = Supervisor("distlog.shutdown.wrap_up", as_orphan=place.has_watcher)
    merge.send(Request(place=place, deadline=deadline))
    return merge
