"""The uploader process: copies a run to DISTLOG_UPLOAD while it grows, and tells TorchX's trackers.

It is a process of its own so that a store that hangs holds up nothing else, and so that the last
bytes still go up after the process that started it was killed.
"""

import os
import queue
import threading
import time
from pathlib import Path

from distlog.events.urls import explain, public
from distlog.recording.notices import say
from distlog.recording.place import Place
from distlog.shutdown import child_process
from distlog.shutdown.deadline import Deadline, seconds_until
from distlog.shutdown.processes import leave_signals_to_parent
from distlog.shutdown.uploading import FINISH, FINISH_AS_LEAD, LEAD, is_tracked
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
        self._uploads: dict[Path, Upload] = {}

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

    def send(self, last: bytes | None = None) -> None:
        try:
            if self._url:
                self._send(last)
            self.problem = ""
        except Exception as error:  # each kind of store has its own
            self.problem = f"cannot upload to {public(self._url)}: {explain(error, self._url)}."
            self._uploads.clear()  # the next round connects afresh, and looks at what is there

    def _send(self, last: bytes | None) -> None:
        runs = self.runs()
        for run in runs:
            if run not in self._uploads:
                remote = Remote(self._url)
                if remote.is_directory(self._place.home.parent):
                    raise RunError("it is DISTLOG_DIR itself")
                self._uploads[run] = Upload(remote, run, self._place.folder)
            upload = self._uploads[run]
            upload.send_own()
            if last == FINISH_AS_LEAD:
                upload.send_collected()
                upload.send_merged()
            if last:
                upload.complete_own()
            upload.send_attachments()
        for left in self._uploads.keys() - runs if runs else ():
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


def _end_after_parent(request: child_process.Request, commands: "queue.Queue[bytes]") -> None:
    while child_process.is_alive(request.parent):
        time.sleep(0.25)
    commands.put(FINISH)
    time.sleep(seconds_until(Deadline.from_now(request.place.settings.exit_seconds).end))
    os._exit(1)


def _work(request: child_process.Request) -> str:
    commands = child_process.commands_from_parent()
    threading.Thread(target=_end_after_parent, args=(request, commands), daemon=True).start()
    uploader, registration = _Uploader(request.place), None
    began, failures, warned, last = time.monotonic(), 0, False, None
    while not last:
        pause = min(max((time.monotonic() - began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        try:
            command = commands.get(timeout=pause)
        except queue.Empty:
            command = b""
        last = command if command in (FINISH, FINISH_AS_LEAD) else None
        # At once under torchrun, in case the pod is killed. Elsewhere the run may still change.
        settled = request.subject == LEAD and request.place.abilities.names_the_run
        if (settled or last == FINISH_AS_LEAD) and is_tracked() and not registration:
            registration = _Registration(
                uploader.address([request.place.run, *uploader.runs()][-1])
            )
            registration.start()
        uploader.send(last)
        failures = failures + 1 if uploader.problem else 0
        if failures >= _FAILURES_BEFORE_WARNING and not (warned or last):
            warned = True
            say(f"{uploader.problem} It will keep trying.")
    if uploader.problem:
        uploader.send(last)
    lines = [uploader.problem]
    if last == FINISH_AS_LEAD and request.place.settings.upload and not uploader.problem:
        lines += [f"uploaded to {uploader.address(run)}" for run in uploader.runs()]
    if registration:
        deadline = Deadline.from_now(request.place.settings.exit_seconds)
        registration.join(seconds_until(deadline.for_tracker))
        lines.append(
            "TorchX's tracker did not answer." if registration.is_alive() else registration.problem
        )
    return "\n".join(filter(None, lines))


def main() -> None:
    leave_signals_to_parent()
    child_process.serve(_work)
