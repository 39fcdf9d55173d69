"""What leaves the machine at the end of a job: the exports, and the rest of the upload."""

from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.runtime.exporting import run_exporters
from distlog.runtime.uploading import Uploading

_MARGIN_SECONDS = 0.3  # for the last lines to reach whoever waits for them


def deliver(
    last_words: str, place: Place, lead: bool, deadline: float, uploading: Uploading | None = None
) -> str:
    """Returns the job's last lines with ours among them, and does so before the deadline."""
    deadline -= _MARGIN_SECONDS
    ours = (guarded(run_exporters)(place, deadline) if lead else None) or []
    if uploading:
        ours += guarded(uploading.finish)(deadline, lead) or []
    lines = last_words.splitlines()
    at = len(lines) - bool(lines and lines[-1].startswith("next: "))
    return "\n".join([*lines[:at], *ours, *lines[at:]])
