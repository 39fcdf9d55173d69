"""collective_mismatch: ranks gave FSDP the gradients of different parameters."""

import collections
from collections.abc import Iterator

from distlog.analysis.collectives import reading
from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.failed import collective_mismatch
from distlog.analysis.findings.failed.restarts import in_its_attempt
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.layout.axes import members
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.layout import MissingGradients
from distlog.events.ranks import name_ranks

_Changes = dict[int, list[tuple[int, list[str]]]]  # by rank: each step, and the names from then on


def find(record: Record) -> Iterator[Finding]:
    for attempt in reversed(record.manifest.attempts):
        if finding := _first_in(record, attempt.number):
            yield in_its_attempt(finding, record, attempt.number)


def _first_in(record: Record, attempt: int) -> Finding | None:
    by_group: dict[tuple[str, str], _Changes] = collections.defaultdict(dict)
    for event in record.typed(MissingGradients, attempt):
        for rank in event.ranks:
            changes = by_group[event.data.first_parameter, event.data.ranks].setdefault(rank, [])
            changes.append((event.step or 0, event.data.names))
    found = (_compare(record, attempt, ranks, changes) for (_, ranks), changes in by_group.items())
    return min(filter(None, found), key=lambda finding: finding.step or 0, default=None)


def _compare(record: Record, attempt: int, ranks: str, changes: _Changes) -> Finding | None:
    for step in sorted({step for of_rank in changes.values() for step, _ in of_rank}):
        changed = {rank for rank, of_rank in changes.items() if step in dict(of_rank)}
        reached = members(ranks) & (changed | _reduced_in(record, attempt, step))
        missing = {rank: _missing(changes.get(rank, []), step) for rank in reached}
        everywhere = set.intersection(*missing.values()) if missing else set()
        if odd := {rank: only for rank, names in missing.items() if (only := names - everywhere)}:
            return _finding(step, odd, reached)
    return None


def _missing(changes: list[tuple[int, list[str]]], step: int) -> set[str]:
    """Returns the names that were missing in any pass of the step."""
    during = [names for at, names in changes if at == step]
    before = [names for at, names in changes if at < step][-1:]
    return {name for names in during or before for name in names}


def _reduced_in(record: Record, attempt: int, step: int) -> set[int]:
    """Returns the ranks that reduced gradients in this step. One that died earlier is left out."""
    ledgers = record.derived(reading.ledgers_of).get(attempt)
    ranks = {rank for rank, last in ledgers.steps.items() if last > step} if ledgers else set()
    difference = record.derived(reading.differences).get(attempt)
    if difference and difference.clash:
        for side in difference.clash.sides:
            if side.call.step == step and "reduce_scatter" in side.call.op:
                ranks.update(side.ranks)
    return ranks


def _finding(step: int, odd: dict[int, set[str]], reached: frozenset[int]) -> Finding:
    names = odd[min(odd)]
    alike = [rank for rank in odd if odd[rank] == names]
    return Finding(
        code="collective_mismatch",
        severity=ERROR,
        ranks=sorted(odd),
        step=step,
        summary=f"at step {step}, {name_ranks(alike)} gave FSDP no gradient for"
        f" {listing(sorted(names))}, unlike {name_ranks(reached.difference(alike))}.",
        evidence=[
            "FSDP packs only the gradients that a rank has, so the ranks' reduce_scatter calls did"
            " not hold the same parameters.",
            "Parameters with no gradient on some rank:"
            f" {listing(sorted(set().union(*odd.values())), 40)}.",
        ],
        advice="Use every parameter on every rank in each pass. An expert that gets no token can be"
        " called with an empty batch, or added to the loss with a factor of 0.",
    )


# This is the cause of the unequal sizes that the ledger then shows, so it stands before them.
CHECK = Check(Stage.SET_UP, find, {"collective_mismatch": collective_mismatch.SCOPE})
