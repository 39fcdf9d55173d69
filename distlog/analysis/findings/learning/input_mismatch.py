"""input_mismatch: ranks that must see the same batch did not."""

import collections
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.sides import minority
from distlog.analysis.layout import axes
from distlog.analysis.layout.axes import Layout
from distlog.analysis.record import Record
from distlog.analysis.training.batches import BATCHES
from distlog.analysis.wording import count
from distlog.events.layout import CONTEXT, TENSOR, UNKNOWN, WholeBatch
from distlog.events.ranks import name_ranks
from distlog.merge.tables import Table

WHOLE_BATCHES = Table(
    "whole_batches",
    (WholeBatch,),
    """SELECT attempt, unnest(ranks) AS rank, coalesce(step, 0) AS step,
        TRY_CAST(data ->> 'fingerprint' AS BIGINT) AS fingerprint FROM events""",
)
_TABLES = {TENSOR: BATCHES, CONTEXT: WHOLE_BATCHES}
_Sides = list[list[int]]  # of ranks with equal batches, the largest first
_Compared = dict[frozenset[int], dict[int, _Sides]]  # by group, then by step


def find(record: Record) -> Iterator[Finding]:
    for (attempt, axis), compared in reversed(record.derived(_comparisons).items()):
        if finding := _finding(axis, compared):
            yield finding.of_attempt(attempt, len(record.manifest.attempts))
            return


def _comparisons(record: Record) -> dict[tuple[int, str], _Compared]:
    return {
        (attempt, axis): _compare(record, attempt, layout, axis)
        for attempt, layout in record.derived(axes.by_attempt).items()
        for axis in _TABLES
        if layout.size(axis) > 1
    }


def _compare(record: Record, attempt: int, layout: Layout, axis: str) -> _Compared:
    groups = {
        rank: layout.group(rank, axis)
        for rank, view in layout.views.items()
        if layout.takes_input(rank) and (view.needs_same_batch or axis == CONTEXT)
    }
    query = f"""SELECT step, rank, count(*), sum(fingerprint) FROM {_TABLES[axis].name}
        WHERE attempt = {attempt} GROUP BY step, rank ORDER BY step, rank"""
    seen = collections.defaultdict(list)
    for step, rank, passes, fingerprint in record.select(_TABLES[axis], query):
        if groups.get(rank):
            seen[groups[rank], step].append((rank, passes, fingerprint))
    compared: _Compared = collections.defaultdict(dict)
    for (group, step), batches in seen.items():
        # A rank that ended in this step may not have recorded all its passes.
        if len(batches) > 1 and len({passes for _, passes, _ in batches}) == 1:
            sides = collections.defaultdict(list)
            for rank, _, fingerprint in batches:
                sides[fingerprint].append(rank)
            compared[group][step] = sorted(sides.values(), key=len, reverse=True)
    return compared


def _finding(axis: str, compared: _Compared) -> Finding | None:
    differing = {
        group: steps
        for group, by_step in compared.items()
        if (steps := [step for step, sides in by_step.items() if len(sides) > 1])
    }
    if not differing:
        return None
    group, steps = min(differing.items(), key=lambda pair: (pair[1][0], min(pair[0])))
    evidence = [
        f"Their inputs differed in {len(steps)} of the {count(len(compared[group]), 'step')} that"
        " were compared, so the model added up parts of unrelated samples."
    ]
    if len(differing) > 1:
        evidence.append(f"The same holds in {count(len(differing) - 1, 'more group')}.")
    return Finding(
        code="input_mismatch",
        severity=ERROR,
        ranks=sorted(r for one, at in differing.items() for r in minority(compared[one][at[0]])),
        step=steps[0],
        summary=f"{name_ranks(group)} form a {axis}-parallel group and need the same batch, but got"
        f" different ones at step {steps[0]}.",
        evidence=evidence,
        advice="Split the data, and seed its shuffling and augmentation, by the data-parallel rank"
        " and not by the global rank. Or broadcast each batch within the group.",
    )


def _shared_batches(record: Record) -> facts.Lack | None:
    layout, attempt = axes.of_last_attempt(record), record.manifest.attempts[-1].number
    needed = ("torch.layout", "torch.models", "torch.context_parallel")
    if lack := facts.attached(record, *needed) or facts.batches(record):
        return lack
    if not layout.sizes or layout.size(UNKNOWN) > 1:
        return facts.Lack("it is not known which ranks must see the same batch")
    compared = [one for (at, _), one in record.derived(_comparisons).items() if at == attempt]
    return facts.applies(
        record, compared, "the job has no tensor or context parallelism"
    ) or facts.require(
        all(compared), "the ranks that share layers may be meant to get different inputs"
    )


def _compared(record: Record) -> str:
    by_axis = record.derived(_comparisons).values()
    steps = max(len(by_step) for by_group in by_axis for by_step in by_group.values())
    return f"the ranks that share a batch had the same one, in {count(steps, 'sampled step')}"


_SCOPE = Scope((facts.several_ranks, _shared_batches), _compared)
CHECK = Check(Stage.BAD_DATA, find, {"input_mismatch": _SCOPE})
