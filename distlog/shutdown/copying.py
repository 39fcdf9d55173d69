"""The job's handle on its copier process. Nothing here touches DISTLOG_DIR."""

import os
import shlex

from distlog.recording.place import Place
from distlog.shutdown.child_process import ChildProcess
from distlog.shutdown.deadline import Deadline

_MAX_STARTS = 10


class Copying:
    """Does nothing where DISTLOG_DIR is local."""

    def __init__(self, place: Place) -> None:
        self._place, self._owner = place, os.getpid()
        self._child: ChildProcess | None = None
        self._starts = 0
        self.keep_alive()

    def keep_alive(self) -> None:
        is_wanted = (
            self._place.staging and self._owner == os.getpid() and self._starts < _MAX_STARTS
        )
        if is_wanted and not (self._child and self._child.is_reachable):
            self._starts += 1
            self._child = ChildProcess("distlog.shutdown.copier", self._place, has_console=False)

    def finish(self, place: Place, deadline: Deadline) -> list[str]:
        """The lines for the console. `place` has the run that the job has agreed on meanwhile."""
        self.keep_alive()
        self._starts = _MAX_STARTS
        if not self._child or self._owner != os.getpid():
            return []
        self._child.tell(b"finish")
        if (problem := self._child.wait(deadline.for_copies)) == "":
            return []
        why, run = problem or "it is slow to answer", shlex.quote(str(place.home))
        return [
            f"not all of the run has reached {place.home.parent} ({why}).",
            f"The rest is in {place.run}, and any reader on this node copies it.",
            f"next: distlog merge {run}",
        ]
