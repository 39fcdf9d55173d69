"""Words the last console lines of a job that has ended, and merges its run."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable

from msgspec.structs import replace

from distlog.events.job import Exit, Finish, Gather
from distlog.recording.guard import guarded
from distlog.recording.notices import say, unmerged_notice
from distlog.recording.place import Place
from distlog.recording.recorder import open_spool
from distlog.shutdown import child_process, slurm_stop
from distlog.shutdown.deadline import Deadline
from distlog.shutdown.delivery import deliver
from distlog.store import layout, staging
from distlog.store.reader import Follower


def own_verdict(place: Place, ranks: list[int]) -> str:
    """Says what one node can tell by itself: that it was stopped, or that its rank failed."""
    from distlog.analysis.findings.failed import failure, hardware_fault
    from distlog.analysis.findings.finding import ERROR, verdict
    from distlog.analysis.record import Record
    from distlog.merge.excerpt import Extent

    with contextlib.suppress(OSError, layout.RunError):
        record = Record(place.run, Extent.ENDS)
        for finding in (*hardware_fault.find(record), *failure.find(record)):
            was_stopped = finding.code == "killed" and not finding.ranks
            is_own = finding.code != "hang" and set(finding.ranks) & set(ranks)
            ended_the_job = finding.attempt == place.attempt and finding.severity == ERROR
            if ended_the_job and (was_stopped or is_own):
                return verdict([finding]) + "\n"
    return "this node cannot tell why the job failed; see the verdict on rank 0's node.\n"


def last_words(place: Place, deadline: Deadline, tell_early: Callable[[str], object]) -> str:
    """Where the merge will take long, a failure's verdict goes to `tell_early` before it begins."""
    from distlog.analysis.findings import diagnose, quick_diagnosis
    from distlog.analysis.findings.finding import NOTE, verdict, wrap
    from distlog.analysis.record import Record
    from distlog.analysis.wording import count
    from distlog.merge.spools import Spools
    from distlog.shutdown import alerts

    alert = None
    try:
        if not any(segment.size for segment in layout.run_segments(place.run)):
            return "nothing could be recorded."
        with contextlib.suppress(OSError):
            layout.create_run(place.run, place.identity)  # again, if it was deleted meanwhile
        if early := quick_diagnosis(Spools(place.run)):
            tell_early(verdict([f for f in early.findings if f.severity != NOTE]))
            alert = alerts.at_the_end(place, early.findings, deadline)
        record = Record(place.run)
    except (OSError, layout.RunError) as error:
        return f"could not merge {place.home}: {error}"
    findings = [finding for finding in diagnose(record) if finding.severity != NOTE]
    alert = alert or alerts.at_the_end(place, findings, deadline)
    is_told = early and findings and findings[0].summary == early.findings[0].summary
    inside = place.home.is_relative_to(os.getcwd())
    run = shlex.quote(os.path.relpath(place.home) if inside else str(place.home))
    manifest = record.manifest
    ranks = len({w.rank for w in manifest.writers if w.rank is not None})
    lines = [verdict(findings)] if findings and not is_told else []
    lines += map(wrap, alert.problems() if alert else [])
    lines.append(f"{count(manifest.events, 'event')} of {count(ranks, 'rank')} are in {run}")
    lines.append(f"next: distlog {'doctor' if findings else 'show'} {run}")
    return "\n".join(lines)


def _wait_for_peers(place: Place, deadline: Deadline, expected: int) -> None:
    """With no launcher, rank 0 gives the ranks that share its directory a moment to end."""
    follower, seen, finished = Follower(place.run, layout.ESSENTIAL), set(), set()
    while time.monotonic() < deadline.for_other_ranks:
        for writer, line in follower.poll():
            if writer.attempt < place.attempt:
                continue
            if writer.rank is not None:
                seen.add(writer.rank)
            if line.kind in (Finish.kind, Gather.kind):
                finished.add(writer.rank)
            elif line.kind == Exit.kind:
                finished.add(line.data.get("rank"))
        if seen <= finished and len(seen) >= expected:
            return
        time.sleep(0.05)


@guarded
def note_slurm_stop(place: Place, deadline: Deadline, is_job_alive: bool = True) -> None:
    if stop := slurm_stop.ask(is_job_alive, deadline.seconds_for_scheduler):
        open_spool(replace(place, rank=None)).emit(stop)


def conclude(place: Place, deadline: Deadline, is_job_alive: bool = True) -> None:
    """Ends a job that has no node process."""
    note_slurm_stop(place, deadline, is_job_alive)
    expected = 0
    here = {segment.writer.rank for segment in layout.run_segments(place.run)} - {None}
    if place.staging and len(here) < place.world_size:
        # The others have staging directories of their own, and their copies are a moment late.
        staging.recover(place.home)
        place, expected = replace(place, staging=None), place.world_size
    if not place.abilities.sees_exit_codes:
        _wait_for_peers(place, deadline, expected)
    words = guarded(last_words)(place, deadline, say) or unmerged_notice(place.home)
    say(deliver(words, place, True, deadline))


def _wrap_up(request: child_process.Request) -> str:
    assert request.deadline
    conclude(request.place, request.deadline)
    return ""


def main() -> None:
    child_process.serve(_wrap_up)
