"""incomplete: ranks or events are missing from the record, and the finding says why."""

from collections.abc import Iterator

from distlog.analysis.failures import endings
from distlog.analysis.findings import counts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed import failure
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count, listing
from distlog.events.job import InternalError, Limit, Unavailable
from distlog.events.ranks import name_ranks
from distlog.merge.manifest import Attempt
from distlog.store.layout import BULK, DETAIL


def find(record: Record) -> Iterator[Finding]:
    gaps = [*_absent_ranks(record), *_lost_events(record), *_unreadable_events(record)]
    if gaps and not record.is_running:
        gaps[:0] = _not_yet_copied(record)
    if gaps:
        yield Finding(
            code="incomplete",
            severity=NOTE if record.is_running else WARNING,
            ranks=sorted({rank for ranks, *_ in gaps for rank in ranks}),
            attempt=record.manifest.attempts[-1].number,
            summary=f"the record lacks {listing([what for _, what, _, _ in gaps], most=3)}.",
            evidence=list(dict.fromkeys(why for _, _, why, _ in gaps)),
            advice=" ".join(dict.fromkeys(advice for *_, advice in gaps)),
        )
    yield from _over_budget(record)
    for what in dict.fromkeys(event.data.what for event in record.typed(Limit)):
        first = next(event for event in record.typed(Limit) if event.data.what == what)
        yield Finding(
            code="incomplete",
            severity=NOTE,
            ranks=first.ranks,
            step=first.step,
            attempt=first.attempt,
            summary=f"distlog stopped recording {what} {at_step(first.step)}, since there were too"
            " many.",
            advice="If you need the later ones, reduce their number.",
        )
    failed = {event.data.where: event.data.error for event in record.typed(InternalError)}
    absent = {event.data.hook: event.data.reason for event in record.typed(Unavailable)}
    for hooks, severity, what in ((failed, WARNING, "failed"), (absent, NOTE, "could not attach")):
        if hooks:
            yield Finding(
                code="incomplete",
                severity=severity,
                summary=f"{count(len(hooks), 'part')} of distlog {what}, so the record may be"
                " incomplete.",
                evidence=[f"{hook}: {reason}" for hook, reason in hooks.items()],
                advice="Training was not affected. Please report this with the run's versions.",
            )


def _over_budget(record: Record) -> Iterator[Finding]:
    """Reports dropped events as a note, since any job that runs long enough outgrows its budget."""
    writers = [writer for writer in record.manifest.writers if writer.trimmed]
    if not writers:
        return
    ranks = sorted({writer.rank for writer in writers if writer.rank is not None})
    total = count(sum(writer.dropped for writer in writers), "dropped event")
    lanes = {lane for writer in writers for lane in writer.trimmed}
    evidence = []
    if BULK in lanes:
        evidence.append(
            "Log lines and the script's own events are missing from the middle of the run."
        )
    if DETAIL in lanes:
        evidence.append(
            "Metrics, times and samples cover the whole run, but are coarser in the middle."
        )
    else:
        evidence.append("Metrics, times and samples are complete.")
    yield Finding(
        code="incomplete",
        severity=NOTE,
        ranks=ranks,
        attempt=writers[-1].attempt,
        summary=f"the record outgrew its size limit, and lacks {total} of"
        f" {name_ranks(ranks) if ranks else 'a launcher'}.",
        evidence=evidence,
        advice="Log less, raise DISTLOG_MAX_BYTES, or use a disk with more free space: a run takes"
        " at most a tenth of the free space.",
    )


_Gap = tuple[list[int], str, str, str]  # ranks, what is missing, why, and what to do
_MERGE = "If other nodes kept records of their own, join them with `distlog merge DIR...`."


def _absent_ranks(record: Record) -> Iterator[_Gap]:
    attempts = record.manifest.attempts
    for attempt in attempts:
        suffix = f" in attempt {attempt.number}" if len(attempts) > 1 else ""
        if missing := attempt.missing_ranks:
            why = "Nothing arrived: distlog was off there, or that node could not write or send."
            if not attempt.launcher_abilities.runs_node_process:
                why = "With no torchrun agent, ranks need one DISTLOG_DIR or distlog.gather()."
            yield missing, f"all of {name_ranks(missing)}{suffix}", why, _MERGE
        if partial := sorted(set(attempt.partial_ranks) - _cut_by_a_signal(record, attempt)):
            why = "No exit was recorded: the launcher was killed too, or its node stopped sending."
            if attempt.exit_codes.keys() >= set(partial):
                why = "The ranks' files are shorter here than they were when the ranks exited."
            advice = _MERGE
            if record.is_running and attempt is attempts[-1]:
                why, advice = "The job is still running.", "Look again when it has ended."
            yield partial, f"the end of {name_ranks(partial)}{suffix}", why, advice


def _cut_by_a_signal(record: Record, attempt: Attempt) -> set[int]:
    """Returns the killed ranks of a job with no agent. Their records rightly have no end."""
    if attempt.launcher_abilities.runs_node_process or record.unfinished_copies:
        return set()
    outcome = endings.of_attempt(record, attempt.number)
    verdicts = [f for f in record.derived(failure.verdicts) if f.attempt == attempt.number]
    kills = [finding for finding in verdicts if finding.code == "killed"]
    is_whole_job = any(not finding.ranks for finding in kills)
    named = {rank for finding in kills for rank in finding.ranks}
    wrote_here = [ending for ending in outcome.ranks.values() if ending.state]
    return {e.rank for e in wrote_here if e.exit or is_whole_job or e.rank in named}


def _not_yet_copied(record: Record) -> Iterator[_Gap]:
    if notes := record.unfinished_copies:
        hosts = listing(dict.fromkeys(note.host for note in notes))
        why = (
            "The job ended before its record had been copied here from a local disk. On"
            f" {notes[0].host} the rest is in {notes[0].staging}, unless that directory was"
            " emptied."
        )
        yield [], f"what {hosts} had not yet copied", why, f"Run `distlog merge` on {hosts}."


def _lost_events(record: Record) -> Iterator[_Gap]:
    writers = record.manifest.writers
    dropped = {w.name: (w.rank, w.lost) for w in writers}
    damaged = {w.name: (w.rank, w.damaged_lines) for w in writers}
    reasons = (
        (
            dropped,
            "dropped event",
            "The disk was full, files were deleted, the byte budget ran out, or a process logged"
            " over 10,000 lines before it joined the job.",
            "Free the disk, log less, or raise DISTLOG_MAX_BYTES.",
        ),
        (
            damaged,
            "damaged line",
            "Lines were torn or damaged on disk. All other lines were read.",
            "Check the disk, or copy the run again.",
        ),
    )
    for losses, noun, why, advice in reasons:
        if lost := [(rank, amount) for rank, amount in losses.values() if amount > 0]:
            ranks = sorted({rank for rank, _ in lost if rank is not None})
            total = count(sum(amount for _, amount in lost), noun)
            yield ranks, f"{total} of {name_ranks(ranks) if ranks else 'a launcher'}", why, advice


def _unreadable_events(record: Record) -> Iterator[_Gap]:
    if events := record.unreadable():
        ranks = sorted({rank for event in events for rank in event.ranks})
        total = count(sum(len(event.ranks) or 1 for event in events), "event")
        kinds = listing(dict.fromkeys(event.kind for event in events))
        why = f"The fields of {kinds} were damaged, cut to size or written by another version."
        why += f" The first error: {events[0].data['reason']}."
        yield (
            ranks,
            f"{total} that cannot be decoded",
            why,
            "`distlog events` prints them as stored.",
        )


def _compared(record: Record) -> str:
    return f"the events of {counts.ranks(record)} arrived"


CHECK = Check(Stage.RECORD, find, {"incomplete": Scope((), _compared)})
