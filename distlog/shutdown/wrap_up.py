"""Merges a run whose job has ended, and words the job's last console lines."""

import contextlib
import os
import shlex
import time

from distlog.events.job import Finish, Gather
from distlog.recording.guard import guarded
from distlog.recording.notices import say, unmerged_notice
from distlog.recording.place import Place
from distlog.shutdown import child_process
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.delivery import deliver
from distlog.store import layout
from distlog.store.reader import Follower


def own_verdict(place: Place, ranks: list[int]) -> str:
    """What one node can tell from its own record: that it was stopped, or a rank of its failed."""
    from distlog.analysis.findings import failure
    from distlog.analysis.findings.finding import verdict
    from distlog.analysis.record import Record

    with contextlib.suppress(OSError, layout.RunError):
        for finding in failure.find(Record(place.run)):
            was_stopped = finding.code == "killed" and not finding.ranks
            is_own = was_stopped or (finding.code != "hang" and set(finding.ranks) & set(ranks))
            if is_own and finding.attempt == place.attempt and finding.severity == "error":
                return verdict([finding]) + "\n"
    return "this node cannot tell why the job failed; see the verdict on rank 0's node.\n"


def last_words(place: Place) -> str:
    from distlog.analysis.findings import diagnose
    from distlog.analysis.findings.finding import verdict
    from distlog.analysis.record import Record
    from distlog.analysis.wording import count

    try:
        if not any(segment.size for segment in layout.run_segments(place.run)):
            return "nothing could be recorded."
        with contextlib.suppress(OSError):
            layout.create_run(place.run, place.identity)  # again, if it was deleted meanwhile
        record = Record(place.run)
    except (OSError, layout.RunError) as error:
        return f"could not merge {place.run}: {error}"
    findings = [finding for finding in diagnose(record) if finding.severity != "note"]
    inside = place.run.is_relative_to(os.getcwd())
    run = shlex.quote(os.path.relpath(place.run) if inside else str(place.run))
    manifest = record.manifest
    ranks = len({w.rank for w in manifest.writers if w.rank is not None})
    lines = [verdict(findings)] if findings else []
    lines.append(f"{count(manifest.events, 'event')} of {count(ranks, 'rank')} are in {run}")
    lines.append(f"next: distlog {'doctor' if findings else 'show'} {run}")
    return "\n".join(lines)


def _wait_for_peers(place: Place, deadline: Deadline) -> None:
    """With no launcher, rank 0 gives the ranks that share its directory a moment to end."""
    follower, running, finished = Follower(place.run, layout.ESSENTIAL), set(), set()
    while time.monotonic() < deadline.for_other_ranks:
        for writer, line in follower.poll():
            running.add(writer.rank)
            if line.kind in (Finish.kind, Gather.kind):
                finished.add(writer.rank)
        if running <= finished:
            return
        time.sleep(0.05)


def _wrap_up(request: child_process.Request) -> str:
    place, deadline = request.place, request.deadline
    assert deadline
    if not place.abilities.sees_exit_codes:
        _wait_for_peers(place, deadline)
    words = guarded(last_words)(place) or unmerged_notice(place.run)
    say(deliver(words, place, True, deadline))
    return ""


def main() -> None:
    child_process.serve(_wrap_up)
