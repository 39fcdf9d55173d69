"""The job's handle on its uploader process. Nothing here waits past the deadline it is given."""

import contextlib
import os
import time
from collections.abc import Iterator

from distlog.events.job import NO_LAUNCHER, SPAWN
from distlog.events.urls import public
from distlog.recording.notices import say
from distlog.recording.place import LAUNCHER, RANK, Place
from distlog.runtime.errand import Errand

ENDING, FINISH, FINISH_AS_LEAD = b"ending", b"finish", b"finish as lead"
LEAD = "lead"  # rank 0's side, which has the merged run and speaks for the job


def is_tracked() -> bool:
    return bool(os.environ.get("TORCHX_TRACKERS") and os.environ.get("TORCHX_JOB_ID"))


class Uploading:
    """Does nothing unless DISTLOG_UPLOAD is set or a TorchX tracker is configured."""

    def __init__(self) -> None:
        self._errand: Errand | None = None
        self._owner, self._url = 0, ""

    def start(self, place: Place, lead: bool) -> None:
        if not self._own() and (place.settings.upload or (lead and is_tracked())):
            self._errand = Errand("distlog.runtime.uploader", place, LEAD * lead, None)
            self._owner, self._url = os.getpid(), place.settings.upload

    def _own(self) -> Errand | None:
        return self._errand if self._owner == os.getpid() else None  # not in a forked child

    def hurry(self) -> None:
        """The ranks have ended, so their last bytes can go up while the run is merged."""
        if errand := self._own():
            errand.tell(ENDING)

    def finish(self, deadline: float, lead: bool) -> list[str]:
        """The lines for the console."""
        if not (errand := self._own()):
            return []
        self._errand = None
        errand.tell(FINISH_AS_LEAD if lead else FINISH)
        if (result := errand.result(deadline)) is None:
            what = f"the upload to {public(self._url)}" if self._url else "the TorchX tracker"
            return [f"{what} did not finish within DISTLOG_EXIT_SECONDS."]
        return result.splitlines()


_without_agent = Uploading()


def start_without_agent(place: Place) -> None:
    """Whoever has a folder of spools uploads it: each rank, or the caller of `mp.spawn`."""
    if (place.launcher, place.role) in ((NO_LAUNCHER, RANK), (SPAWN, LAUNCHER)):
        _without_agent.start(place, lead=not place.rank)


@contextlib.contextmanager
def ending_without_agent(place: Place, lead: bool) -> Iterator[None]:
    """Around the merge, with which it shares the time that the exit may take."""
    deadline = time.monotonic() + place.settings.exit_seconds * 0.95
    _without_agent.hurry()
    yield
    say("\n".join(_without_agent.finish(deadline, lead)))
