"""Describes the outcome of `replan --observed`: what it changed, and what it may not change."""

from collections.abc import Iterator

import msgspec

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.balance import CLEARLY
from distlog.analysis.plans.ignored import COLUMNS_STEP, own_enumerator
from distlog.analysis.plans.shapes import Plan, total
from distlog.analysis.plans.why import candidates_by_key
from distlog.analysis.wording import listing
from distlog.cli import terminal
from distlog.cli.replan_times import expected_step_ms, reached_text, step_text
from distlog.events.sharding import ROW_WISE
from distlog.replan.request import Changes
from distlog.replan.search import Replanned
from distlog.replan.trials import replicated


class Advice(msgspec.Struct, kw_only=True):
    """Describes a better plan that the planner made and that the script or a checkpoint forbids."""

    summary: str
    tables: list[str]
    balance: float
    expected_step_ms: float | None
    constraints: str  # all of them, in Python


def advice(recorded: SourcedPlan, result: Replanned) -> list[Advice]:
    found = []
    if trial := result.overriding:
        blocked = [split for split in trial.splits if split.forbidden_by]
        first, more = blocked[0], [split.table.name for split in blocked[1:]]
        summary = (
            f"The script's own {first.forbidden_by} for {first.table.name} prevents a better"
            f" plan{f', as do its constraints for {listing(more)}' if more else ''}. With"
            f" {first.source}{' and similar splits' if trial.splits[1:] else ''}, the planner"
            f" reaches {reached_text(recorded, trial)}. --override allows this plan."
        )
        found.append((summary, [split.table.name for split in blocked], trial))
    if trial := result.replicating:
        moved = sorted(replicated(trial.plan) ^ replicated(result.best.plan))
        summary = (
            f"If {listing(moved)} moved to or from data_parallel, the planner would reach"
            f" {reached_text(recorded, trial)}. Such a move changes a table's optimizer and its"
            " keys in checkpoints, so only the script can make it. --json has those constraints"
            " under advice."
        )
        found.append((summary, moved, trial))
    if trial := result.fresh:
        cut = [split.table.name for split in trial.splits]
        summary = (
            f"With --fresh the planner {f'cuts {listing(cut)} and ' if cut else ''}reaches"
            f" {reached_text(recorded, trial)}. The run's checkpoints would then no longer load:"
            f" {result.obstacles(trial)[0]}."
        )
        found.append((summary, cut, trial))
    return [
        Advice(
            summary=text,
            tables=tables,
            balance=better.balance,
            expected_step_ms=expected_step_ms(recorded, better),
            constraints=better.replayed.source,
        )
        for text, tables, better in found
    ]


def print_outcome(recorded: SourcedPlan, result: Replanned, changes: Changes) -> None:
    before, after = result.balance_before, result.best.balance
    if not before:
        terminal.heading(f"With these changes, the balance of lookups is {after:.2f}.")
    elif abs(after - before) > 0.005:
        where = (
            "The"
            if changes.keeps_job
            else ("With these changes, compared with the script's own plan, the")
        )
        terminal.heading(f"{where} balance of lookups goes from {before:.2f} to {after:.2f}.")
    elif changes.keeps_job:
        terminal.heading(f"No gain: the balance stays {after:.2f}.")
    else:
        terminal.heading(
            f"With these changes, the balance of lookups is {after:.2f}, as in the script's own"
            " plan."
        )
    for line in _reasons(recorded, result):
        terminal.say(line, "  ")


def print_further(result: Replanned, changes: Changes, further: list[Advice]) -> None:
    """Says what becomes of the run's checkpoints, and which better plans were ruled out."""
    if obstacles := result.obstacles(result.best):
        more = f", and likewise for {len(obstacles) - 1} more" if obstacles[1:] else ""
        text = f"The run's checkpoints do not load under this plan: {obstacles[0]}{more}."
        terminal.say(text, "  ", fg="yellow")
    elif result.checkpoints and changes.observed and not result.best.plan.error:
        stays = ", in which every shard stays on its rank" if result.checkpoints.is_per_rank else ""
        terminal.say(f"The run's checkpoints load under this plan{stays}.", "  ")
    for item in further:
        terminal.say(item.summary, "  ")


def _reasons(recorded: SourcedPlan, result: Replanned) -> Iterator[str]:
    best = result.best
    yield step_text(recorded, best)
    if result.worse:
        yield (
            f"With the measured inputs the planner reaches a worse balance, {result.worse:.2f}, so"
            " the recorded constraints are kept."
        )
    if best.splits:
        cuts = (f"{s.table.name} into {s.pieces} of {s.min_partition} columns" for s in best.splits)
        yield f"The plan cuts {listing(cuts)}. Each piece gets all the ids."
        if enumerator := own_enumerator(recorded.call):
            yield (
                f"The script's enumerator, {enumerator}, may ignore these cuts. `distlog doctor` on"
                " the next run says whether it did."
            )
    if result.sized_caches:
        sizes = (f"{name} {share:.1%}" for name, share in result.sized_caches.items())
        yield f"The UVM caches are sized from the measured miss rates: {listing(sizes)}."
    if best.balance >= CLEARLY:
        yield from _what_is_left(best.replayed.sourced)
    risky = _could_overload_a_rank(best.plan)
    if guessed := [name for name in best.evenly_spread if name in risky]:
        yield (
            f"This assumes that the ids of {listing(guessed)} spread evenly over their rows. A run"
            " with DISTLOG_IDS=1 measures their real spread."
        )


def _could_overload_a_rank(plan: Plan) -> set[str]:
    """Returns the tables that would clearly worsen the balance if one shard got all their ids."""
    loads = {rank.rank: rank.lookups or 0 for rank in plan.ranks}
    limit = CLEARLY * max(loads.values())
    return {
        table.name
        for table in plan.tables
        if table.lookups + max(loads[s.rank] - (s.lookups or 0) for s in table.shards) >= limit
    }


def _what_is_left(sourced: SourcedPlan) -> Iterator[str]:
    """Names the table that has most of the busiest rank's lookups, if that table is too much."""
    plan = sourced.plan
    busiest = max(plan.ranks, key=lambda rank: rank.lookups or 0).rank
    mean = total(plan.ranks, "lookups") / len(plan.ranks)
    held = [(s, table) for table in plan.tables for s in table.shards if s.rank == busiest]
    shard, table = max(held, key=lambda pair: pair[0].lookups or 0)
    times, pieces = (shard.lookups or 0) / mean, len(table.shards)
    is_skewed = (shard.lookups or 0) >= CLEARLY * table.lookups * shard.sizes[0] / table.rows
    if table.sharding_type in ROW_WISE and is_skewed:
        yield (
            f"The ids of {table.name} crowd into some row-wise shards, and the planner cannot see"
            " such skew. Hashing or permuting the ids removes it."
        )
    elif times >= CLEARLY:
        what = f"one of its {pieces} shards" if pieces > 1 else "the unsplit table"
        is_finest = shard.sizes[1] <= COLUMNS_STEP
        yield (
            f"The remaining imbalance comes from {table.name}: {what} serves {times:.2f} times a"
            f" rank's mean lookups{', and no piece can be narrower' if is_finest else ''}."
        )
        offer = candidates_by_key(sourced.call).get(table.key) if sourced.call else None
        by_rows = (
            [o.shard_count for o in offer.options if o.sharding_type == "row_wise"] if offer else []
        )
        if by_rows and pieces < by_rows[0] <= table.rows:
            yield (
                f"sharding_types=['row_wise'] would spread the table over {by_rows[0]:,} ranks, at"
                " the cost of more communication. The planner had that option, and did not take it."
            )
