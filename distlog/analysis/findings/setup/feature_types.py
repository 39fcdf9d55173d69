"""feature_order: some ranks' batches change their dtypes, and the others' do not.

The ranks exchange these tensors as bytes, so this stands before the failure that follows.
"""

import collections
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.sides import minority
from distlog.analysis.record import Record
from distlog.analysis.wording import at_step
from distlog.events.ranks import name_ranks
from distlog.events.tensors import Features
from distlog.merge.rows import Typed


def find(record: Record) -> Iterator[Finding]:
    for attempt, finding in record.derived(by_attempt).items():
        yield in_its_attempt(finding, record, attempt)


def by_attempt(record: Record) -> dict[int, Finding]:
    by_module = collections.defaultdict(list)
    for event in record.typed(Features):
        by_module[event.attempt, event.data.call, event.data.module].append(event)
    found = {}
    for (attempt, _, _), events in by_module.items():
        if attempt not in found and (finding := _first_split(events)):
            found[attempt] = finding
    return found


def _first_split(events: list[Typed[Features]]) -> Finding | None:
    by_step = collections.defaultdict(list)
    for event in events:
        by_step[-1 if event.data.first else event.step or 0].append(event)
    dtypes: dict[int, str] = {}
    for step, changes in sorted(by_step.items()):
        before = dict(dtypes)
        dtypes |= {rank: str(event.data.dtypes) for event in changes for rank in event.ranks}
        sides = collections.defaultdict(list)
        for rank, rank_dtypes in sorted(dtypes.items()):
            sides[rank_dtypes].append(rank)
        if len(sides) > 1:
            changed = sorted(rank for rank in before if before[rank] != dtypes[rank])
            ranks = changed or minority(sides.values())
            odd = dtypes[ranks[-1]]
            usual = max(sides.keys() - {odd}, key=lambda other: len(sides[other]))
            shown = changes[0].step if step < 0 else step
            return Finding(
                code="feature_order",
                severity=ERROR,
                ranks=ranks,
                step=shown,
                summary=f"the batch of {name_ranks(sides[odd])} {at_step(shown)} has dtypes {odd},"
                f" where the batch of {name_ranks(sides[usual])} has {usual}.",
                evidence=[
                    "The ranks exchange these tensors as bytes, so they misread each other's data."
                ],
                advice="Build every KeyedJaggedTensor with fixed dtypes for lengths and values.",
            )
    return None


CHECK = Check(
    Stage.SET_UP,
    find,
    {"feature_order": Scope((facts.feature_keys,), "the batches' dtypes were equal on all ranks")},
)
