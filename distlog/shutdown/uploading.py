"""The job's handle on its uploader process. Nothing here waits past the deadline it is given."""

import os

from distlog.events.urls import public
from distlog.recording.place import Place
from distlog.shutdown.child_process import ChildProcess

ENDING, FINISH, FINISH_AS_LEAD = b"ending", b"finish", b"finish as lead"
LEAD = "lead"  # rank 0's side, which has the merged run and speaks for the job


def is_tracked() -> bool:
    return bool(os.environ.get("TORCHX_TRACKERS") and os.environ.get("TORCHX_JOB_ID"))


class Uploading:
    """Does nothing unless DISTLOG_UPLOAD is set or a TorchX tracker is configured."""

    def __init__(self) -> None:
        self._child: ChildProcess | None = None
        self._owner, self._url = 0, ""

    def start(self, place: Place, lead: bool) -> None:
        is_wanted = place.settings.upload or (lead and is_tracked())
        if is_wanted and not self._own():
            self._child = ChildProcess("distlog.shutdown.uploader", place, LEAD if lead else "")
            self._owner, self._url = os.getpid(), place.settings.upload

    def _own(self) -> ChildProcess | None:
        return self._child if self._owner == os.getpid() else None  # not in a forked child

    def hurry(self) -> None:
        """The ranks have ended, so their last bytes can go up while the run is merged."""
        if child := self._own():
            child.tell(ENDING)

    def finish(self, deadline: float, lead: bool) -> list[str]:
        """The lines for the console."""
        if not (child := self._own()):
            return []
        self._child = None
        child.tell(FINISH_AS_LEAD if lead else FINISH)
        if (result := child.result(deadline)) is None:
            what = f"the upload to {public(self._url)}" if self._url else "the TorchX tracker"
            return [f"{what} did not finish within DISTLOG_EXIT_SECONDS."]
        return result.splitlines()
