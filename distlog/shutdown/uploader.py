"""The uploader process copies a run to DISTLOG_UPLOAD while it grows, and tells TorchX's trackers.

It is a process of its own so that a store that hangs holds up nothing else, and so that the last
bytes still go up after the process that started it was killed.
"""

import os
import threading
import time
from pathlib import Path

from distlog.events.urls import explain, public
from distlog.recording.notices import say
from distlog.recording.place import Place
from distlog.shutdown import child_process
from distlog.shutdown.child_process import Parent, Request
from distlog.shutdown.deadline import Deadline, seconds_until
from distlog.shutdown.ending import LEAD, is_tracked
from distlog.store import layout
from distlog.store.layout import RunError
from distlog.store.remote import Remote
from distlog.store.upload import Upload

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0  # object stores charge by the request
_FAILURES_BEFORE_WARNING = 3


class _Uploader:
    def __init__(self, place: Place) -> None:
        self.problem = ""  # of the latest round
        self._place, self._url = place, place.settings.upload
        self._uploads: dict[Path, Upload] = {}  # until they are withdrawn
        self._connected: set[Path] = set()

    def runs(self) -> list[Path]:
        """Without torchrun, a rank takes its folder to the run that its job agrees on."""
        place = self._place
        if place.abilities.names_the_run:
            return [place.run]
        found = place.run.parent.glob(f"*/{layout.SPOOLS}/{place.folder}")
        return sorted(folder.parent.parent for folder in found)

    def address(self, run: Path) -> str:
        return (
            f"{public(self._url).rstrip('/')}/{run.name}"
            if self._url
            else str(self._place.home.with_name(run.name))
        )

    def send(self, is_last: bool, with_merged: bool) -> None:
        try:
            if self._url:
                self._send(is_last, with_merged)
            self.problem = ""
        except Exception as error:  # each kind of store has its own
            self.problem = f"cannot upload to {public(self._url)}: {explain(error, self._url)}."
            self._connected.clear()  # the next round connects afresh, and looks at what is there

    def _send(self, is_last: bool, with_merged: bool) -> None:
        runs = self.runs()
        for run in runs:
            if run not in self._connected:
                remote = Remote(self._url)
                if remote.is_directory(self._place.home.parent):
                    raise RunError("it is DISTLOG_DIR itself")
                self._uploads[run] = Upload(remote, run, self._place.folder)
                self._connected.add(run)
            upload = self._uploads[run]
            upload.send_own()
            if with_merged:
                upload.send_collected()
                upload.send_merged()
            if is_last:
                upload.complete_own()
            upload.send_attachments()
        if runs:
            for left in self._uploads.keys() - runs:
                self._connected.discard(left)
                self._uploads.pop(left).withdraw()


class _Registration(threading.Thread):
    def __init__(self, address: str) -> None:
        super().__init__(daemon=True)
        self.problem, self._address = "", address

    def run(self) -> None:
        try:
            from torchx.tracker.api import trackers_from_environ

            for tracker in trackers_from_environ():
                tracker.add_artifact(os.environ["TORCHX_JOB_ID"], "distlog", self._address)
        except Exception as error:
            self.problem = f"cannot register the run with TorchX's tracker: {explain(error, '')}."


def _pause(parent: Parent[Request], seconds: float) -> bool:
    """Waits until the next round is due or asked for. Returns whether that round is the last."""
    until = time.monotonic() + seconds
    while not parent.receive(child_process.POLL_SECONDS) and time.monotonic() < until:
        if not child_process.is_alive(parent.request.parent):
            return True
    return bool(parent.request.deadline)


def _upload(parent: Parent[Request]) -> str:
    place, pid = parent.request.place, parent.request.parent
    child_process.die_after_job(lambda: child_process.is_alive(pid), place.settings.exit_seconds)
    uploader, registration = _Uploader(place), None
    began, failures, warned, is_last = time.monotonic(), 0, False, False
    while not is_last:
        seconds = min(max((time.monotonic() - began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        is_last = _pause(parent, seconds)
        is_lead = parent.request.subject == LEAD
        with_merged = is_lead and bool(parent.request.deadline)
        # At once under torchrun, in case the pod is killed. Elsewhere the run may still change.
        is_run_settled = with_merged or (is_lead and place.abilities.names_the_run)
        if is_run_settled and is_tracked() and not registration:
            registration = _Registration(uploader.address([place.run, *uploader.runs()][-1]))
            registration.start()
        uploader.send(is_last, with_merged)
        failures = failures + 1 if uploader.problem else 0
        if failures >= _FAILURES_BEFORE_WARNING and not (warned or is_last):
            warned = True
            say(f"{uploader.problem} It will keep trying.")
    if uploader.problem:
        uploader.send(is_last, with_merged)
    lines = [uploader.problem]
    if with_merged and place.settings.upload and not uploader.problem:
        lines += [f"uploaded to {uploader.address(run)}" for run in uploader.runs()]
    if registration:
        registration.join(seconds_until(Deadline.from_now(place.settings.exit_seconds).for_tracker))
        lines.append(
            "TorchX's tracker did not answer." if registration.is_alive() else registration.problem
        )
    return "\n".join(filter(None, lines))


def main() -> None:
    child_process.serve_until_end(_upload, Request)
