"""Ends a rank's record when its code ends, which under Ray is before its process does."""

from distlog.events.job import End, Finish
from distlog.launchers import watcher
from distlog.recording.guard import guarded
from distlog.recording.place import RANK
from distlog.recording.recorder import active
from distlog.shutdown import without_node


@guarded
def flush() -> None:
    recorder = active()
    for callback in recorder.on_finish:
        callback()
    if recorder.spool:
        recorder.metrics.flush()
        recorder.steps.flush()


def finish() -> bool:
    """Returns whether this process is a rank that records."""
    recorder = active()
    recorder.recover_lost_files()
    flush()
    if not (recorder.spool and recorder.place and recorder.place.role == RANK):
        return False
    recorder.emit(Finish(phase=recorder.state().phase))
    recorder.report_dropped()
    return True


@guarded
def close() -> None:
    """With no node process, this also ends the job or hands in this rank's part of it."""
    flush()
    place = active().place
    if place and place.looks_after_folder and place.run.is_dir():
        if place.speaks_for_job:
            active().emit(End())
        without_node.finish(place, watcher.stop)
        if place.staging and not place.run.is_dir():  # all is copied, and the disk answers
            active().leave_staging()
    watcher.stop()
