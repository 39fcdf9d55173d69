"""id_out_of_range: a batch's lengths claim more ids than it has.

The ranks size their all-to-all by the lengths, so this stands before the failure that follows.
"""

import collections
from collections.abc import Iterator

from distlog.analysis.failures import endings
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count
from distlog.events.ranks import name_ranks
from distlog.events.tables import BadLengths
from distlog.merge.rows import Typed

STEPS_AHEAD = 3  # of a failure, since a pipeline sends its batches early and a GPU lags


def find(record: Record) -> Iterator[Finding]:
    for attempt, events in _events(record).items():
        yield in_its_attempt(_finding(events), record, attempt)


def by_attempt(record: Record) -> dict[int, Finding]:
    """Returns the findings that explain how their attempt ended."""
    found, bad = {}, _events(record)
    for outcome in record.derived(endings.by_attempt) if bad else ():
        reached = max(ending.step or 0 for ending in outcome.ranks.values())
        events = bad.get(outcome.attempt.number, [])
        if late := [e for e in events if e.step is None or reached - e.step <= STEPS_AHEAD]:
            found[outcome.attempt.number] = _finding(late)
    return found


def _events(record: Record) -> dict[int, list[Typed[BadLengths]]]:
    found = collections.defaultdict(list)
    for event in sorted(record.typed(BadLengths), key=lambda event: event.step or 0):
        found[event.attempt].append(event)
    return found


def _finding(events: list[Typed[BadLengths]]) -> Finding:
    first = events[0]
    ranks = sorted({rank for event in events for rank in event.ranks})
    claimed, ids = first.data.claimed_ids, first.data.ids
    evidence = [
        f"The batch went to {first.data.module or 'the sharded module'}. The ranks size their"
        " all-to-all by the lengths, so the error may show on another rank."
    ]
    if ranks != first.ranks:
        evidence.append(f"In all, {name_ranks(ranks)} sent such batches.")
    return Finding(
        code="id_out_of_range",
        severity=ERROR,
        ranks=ranks,
        step=first.step,
        summary=f"the lengths in the batch of {name_ranks(first.ranks)} {at_step(first.step)} claim"
        f" {count(claimed, 'id')}, {claimed - ids:,} more than the batch has.",
        evidence=evidence,
        advice="Look for code that changes a KeyedJaggedTensor's lengths in place, reuses their"
        " buffer, or truncates only the values. Build a new KeyedJaggedTensor instead.",
    )


CHECK = Check(
    Stage.SET_UP,
    find,
    {
        "id_out_of_range": Scope(
            (facts.table_inputs,), "no batch's lengths claimed more ids than it had"
        )
    },
)
