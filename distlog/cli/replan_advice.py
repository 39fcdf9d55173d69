"""Words the outcome of `replan --observed`: what it changed, and what it may not change."""

from collections.abc import Iterator

import msgspec

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.balance import CLEARLY, is_uneven
from distlog.analysis.plans.shapes import lookup_balance
from distlog.analysis.wording import listing
from distlog.cli import terminal
from distlog.replan.search import Replanned, replicated


class Advice(msgspec.Struct, kw_only=True):
    """Describes a better plan that the planner made, and that the script does not allow."""

    summary: str
    tables: list[str]
    balance: float
    constraints: str  # all of them, in Python


def advice(recorded: SourcedPlan, result: Replanned) -> list[Advice]:
    found = []
    if trial := result.overriding:
        blocked = [split for split in trial.splits if split.forbidden_by]
        first, more = blocked[0], [split.table.name for split in blocked[1:]]
        summary = (
            f"The script's own {first.forbidden_by} for {first.table.name} stands in the way"
            f"{f', as do its constraints for {listing(more)}' if more else ''}. With {first.source}"
            f"{' and the like' if trial.splits[1:] else ''}, the planner reaches"
            f" {trial.balance:.2f}. --override takes that."
        )
        found.append((summary, [split.table.name for split in blocked], trial))
    if trial := result.replicating:
        moved = sorted(replicated(trial.plan) ^ replicated(recorded.plan))
        summary = (
            f"Moving {listing(moved)} to or from data_parallel, the planner reaches"
            f" {trial.balance:.2f}. That changes a table's optimizer and its keys in checkpoints,"
            " so only the script can do it. --json has those constraints under advice."
        )
        found.append((summary, moved, trial))
    return [
        Advice(
            summary=text, tables=tables, balance=better.balance, constraints=better.replayed.source
        )
        for text, tables, better in found
    ]


def print_outcome(recorded: SourcedPlan, result: Replanned, further: list[Advice]) -> None:
    before, after = lookup_balance(recorded.plan) or 1, result.best.balance
    verdict = f"The balance of lookups goes from {before:.2f} to {after:.2f}."
    terminal.heading(
        verdict if abs(after - before) > 0.005 else f"No gain: the balance stays {after:.2f}."
    )
    for line in (*_reasons(result), *(item.summary for item in further)):
        terminal.say(line, "  ")


def _reasons(result: Replanned) -> Iterator[str]:
    best = result.best
    if result.worse:
        yield (
            f"With the measured inputs the planner does worse, {result.worse:.2f}, so these are the"
            " recorded constraints."
        )
    if best.splits:
        cuts = (f"{s.table.name} into {s.pieces} of {s.min_partition} columns" for s in best.splits)
        yield f"It cuts {listing(cuts)}. Each piece gets all the ids, so check the step's time."
    if result.sized_caches:
        sizes = (f"{name} {share:.1%}" for name, share in result.sized_caches.items())
        yield f"The UVM caches are sized from the measured miss rates: {listing(sizes)}."
    uneven = [table.name for table in best.plan.tables if is_uneven(table)]
    if uneven and best.balance >= CLEARLY:
        yield (
            f"The ids of {listing(uneven)} crowd into some row-wise shards, and the planner cannot"
            " see such skew. Hashing or permuting the ids removes it."
        )
    if best.evenly_spread:
        yield (
            f"This assumes that the ids of {listing(best.evenly_spread)} spread evenly over their"
            " rows. A run with DISTLOG_IDS=1 measures that."
        )
