"""id_out_of_range: a rank sent ids that their table does not have."""

import collections
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step, count, listing
from distlog.events.measured import Inputs
from distlog.events.ranks import name_ranks
from distlog.events.tensors import OutOfRange


def find(record: Record) -> Iterator[Finding]:
    events = sorted(record.typed(OutOfRange), key=lambda event: (event.attempt, event.step or 0))
    seen = collections.defaultdict(list)
    for event in events:
        for bad in event.data.features:
            seen[bad.table, bad.feature].append((event.ranks, bad))
    if not seen:
        return
    tables = list(dict.fromkeys(table for table, _ in seen))
    ranks = sorted({rank for event in events for rank in event.ranks})
    first = events[0].data.features[0]
    yield Finding(
        code="id_out_of_range",
        severity=ERROR,
        ranks=ranks,
        tables=tables,
        step=events[0].step,
        attempt=events[0].attempt,
        summary=f"{name_ranks(ranks)} sent ids out of range for {listing(tables)}, first seen"
        f" {at_step(events[0].step)}: feature {first.feature!r} has {first.example}, and"
        f" {first.table} takes 0 to {first.limit - 1}.",
        evidence=[
            *(
                f"{table}, feature {feature!r}:"
                f" {count(sum(b.count * len(r) for r, b in sent), 'bad id')}"
                f" in the sampled batches of {name_ranks(k for r, _ in sent for k in r)}, such as"
                f" {sent[0][1].example}."
                for (table, feature), sent in list(seen.items())[:8]
            ),
            "By default FBGEMM reads and trains row 0 for each such id.",
        ],
        advice=f"Hash the feature into range, as in ids % {first.limit}, or enlarge the table."
        " DISTLOG_WATCH_EVERY=1 checks every batch.",
    )


def _compared(record: Record) -> str:
    steps = {(event.attempt, event.step) for event in record.typed(Inputs)}
    return f"every id was within its table, in {count(len(steps), 'sampled step')}"


CHECK = Check(Stage.BAD_DATA, find, {"id_out_of_range": Scope((facts.table_inputs,), _compared)})
