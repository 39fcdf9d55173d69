"""Every job ends in one sequence: conclude its run, finish the upload, then finish the copy.

Under torchrun the node process has the uploader, so that a run goes up merged even if the agent
is killed, and the agent has the copier. With no node process, one process has both.
"""

import os
import shlex
from collections.abc import Callable

from msgspec.structs import replace

from distlog.events.urls import public
from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.shutdown.child_process import Request
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.supervisor import Supervisor

LEAD = "lead"  # the uploader's subject on rank 0's side, which has the merged run


def is_tracked() -> bool:
    return bool(os.environ.get("TORCHX_TRACKERS") and os.environ.get("TORCHX_JOB_ID"))


def add_lines(last_words: str, more: list[str]) -> str:
    """Adds lines to the job's last words, above the one that names the next command."""
    lines = last_words.splitlines()
    if lines and lines[-1].startswith("next: "):
        return "\n".join([*lines[:-1], *more, lines[-1]])
    return "\n".join(lines + more)


class JobEnd:
    """Keeps a folder's uploader and copier until the job ends. It never touches DISTLOG_DIR."""

    def __init__(self) -> None:
        self._uploader = Supervisor("distlog.shutdown.uploader")
        self._copier = Supervisor("distlog.shutdown.copier", has_console=False)

    @guarded
    def start_uploader(self, place: Place, lead: bool) -> None:
        is_wanted = place.settings.upload or (lead and is_tracked())
        if is_wanted and not self._uploader.request:
            self._uploader.send(Request(place=place, subject=LEAD if lead else ""))

    @guarded
    def start_copier(self, place: Place) -> None:
        if place.staging and not self._copier.request:
            self._copier.send(Request(place=place))

    def keep_alive(self) -> None:
        self._uploader.keep_alive()
        self._copier.keep_alive()

    def finish(
        self, place: Place, lead: bool, deadline: Deadline, conclude: Callable[[], str]
    ) -> str:
        """Returns the console's last lines. `conclude` merges and exports, and returns its own."""
        if self._uploader.request:  # a round now sends the ranks' last bytes during the merge
            guarded(self._uploader.send)(self._uploader.request)
        lines = add_lines(conclude(), self._finish_upload(place, lead, deadline) or []).splitlines()
        return "\n".join(lines + (self._finish_copy(place, deadline) or []))

    @guarded
    def _finish_upload(self, place: Place, lead: bool, deadline: Deadline) -> list[str]:
        if not _tell_to_finish(self._uploader, deadline, LEAD if lead else ""):
            return []
        # A node process needs the time after `for_delivery` to pass these lines to the agent.
        until = deadline.for_delivery if place.abilities.runs_node_process else deadline.for_copies
        if (result := self._uploader.result(until)) is not None:
            return result.splitlines()
        url = place.settings.upload
        what = f"the upload to {public(url)}" if url else "the TorchX tracker"
        return [f"{what} did not finish within DISTLOG_EXIT_SECONDS."]

    @guarded
    def _finish_copy(self, place: Place, deadline: Deadline) -> list[str]:
        if not _tell_to_finish(self._copier, deadline):
            return []
        if (problem := self._copier.result(deadline.for_copies, may_go_on=True)) == "":
            return []
        why = problem or "it is slow to answer"
        return [
            f"not all of the run has reached {place.home.parent} ({why}).",
            f"The rest is in {place.run}, and any reader on this node copies it.",
            f"next: distlog merge {shlex.quote(str(place.home))}",
        ]


def _tell_to_finish(helper: Supervisor, deadline: Deadline, subject: str = "") -> bool:
    """Returns False if this process has no such helper."""
    if not (helper.request and helper.is_ours):
        return False
    helper.keep_alive()
    helper.send_last(replace(helper.request, deadline=deadline, subject=subject))
    return True
