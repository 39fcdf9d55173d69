"""What leaves the machine at the end of a job: the exports, and the rest of the upload."""

from distlog.recording.guard import guarded
from distlog.recording.place import Place
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.exporting import run_exporters
from distlog.shutdown.uploading import Uploading


def deliver(
    last_words: str,
    place: Place,
    lead: bool,
    deadline: Deadline,
    uploading: Uploading | None = None,
) -> str:
    """Returns the job's last lines with ours among them, and does so before the deadline."""
    ours = []
    if lead:
        ours += guarded(run_exporters)(place, deadline) or []
    if uploading:
        ours += guarded(uploading.finish)(deadline.for_delivery, lead) or []
    lines = last_words.splitlines()
    if lines and lines[-1].startswith("next: "):
        ours.append(lines.pop())
    return "\n".join(lines + ours)
