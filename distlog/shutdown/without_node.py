"""Ends a job that has no node process. The process that looks after a folder of spools does so."""

import contextlib
import sys

from distlog.recording.notices import say, unmerged_notice
from distlog.recording.place import Place
from distlog.shutdown.child_process import ChildProcess
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.uploading import Uploading

_uploading = Uploading()


def start(place: Place) -> None:
    _uploading.start(place, lead=place.speaks_for_job)


def finish(place: Place) -> None:
    deadline = Deadline.from_now(place.settings.exit_seconds)
    _uploading.hurry()
    if place.speaks_for_job:
        for stream in (sys.stdout, sys.stderr):  # so that our lines come last
            with contextlib.suppress(Exception):
                stream.flush()
        # In a process of its own, so that the merge never takes the training process's memory.
        wrap_up = ChildProcess("distlog.shutdown.wrap_up", place, deadline=deadline)
        if wrap_up.result(deadline.for_last_words) is None:
            say(unmerged_notice(place.run))
    say("\n".join(_uploading.finish(deadline.for_upload_after_last_words, place.speaks_for_job)))
