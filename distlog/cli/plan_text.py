"""Holds the wording and the tables that `plan`, `diff`, `replan` and `show` share."""

from collections.abc import Collection
from typing import Any

import click

from distlog.analysis.plans import Plan, SourcedPlan, all_plans, current_plan
from distlog.analysis.plans.diff import (
    ALLOCATED,
    ESTIMATED_SIZE,
    ESTIMATED_TIME,
    LOOKUP_TIME,
    LOOKUPS,
    Move,
    RankChange,
)
from distlog.analysis.plans.shapes import RankTotal, imbalance
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing, number, size
from distlog.cli import terminal
from distlog.events.ranks import format_ranks
from distlog.events.sharding import IN_DEVICE_MEMORY
from distlog.store.layout import RunError

SHOWN_RANKS, _SHOWN_MOVES = 16, 10
index_option = click.option("--index", type=int, help="Which of several plans, counted from 0.")


def choose(record: Record, index: int | None = None) -> SourcedPlan:
    plans, current = record.derived(all_plans), current_plan(record)
    if not current:
        raise RunError(f"{record.manifest.id} has no sharding plan: it did not plan or shard.")
    if index is not None and not -len(plans) <= index < len(plans):
        raise RunError(f"there is no plan {index}: this run has plans 0-{len(plans) - 1}.")
    return current if index is None else plans[index]


def partitioner_text(plan: Plan) -> str:
    if not (used := plan.partitioner):
        return ""
    return f"{used.name}({terminal.arguments_text(used.settings)}), {count(used.calls, 'call')}"


def placement_text(sharding_type: str, kernel: str) -> str:
    if kernel in IN_DEVICE_MEMORY:
        return sharding_type
    return f"{sharding_type} {kernel.removeprefix('fused_')}"


def used_bytes(rank: RankTotal) -> int:
    return max(rank.allocated_device_bytes or 0, rank.estimated_device_bytes or 0)


def busiest_first(plan: Plan, wanted: Collection[int] = ()) -> list[RankTotal]:
    """Orders the ranks for a shortened table, which also shows the fullest and those `wanted`."""

    def load(rank: RankTotal) -> tuple[float, float, int]:
        return rank.lookups or 0, rank.estimated_ms or 0, used_bytes(rank)

    ranks = sorted(plan.ranks, key=load, reverse=True)
    fullest = max(ranks, key=used_bytes, default=None)
    needed = [rank for rank in ranks if rank is fullest or rank.rank in wanted]
    others = [rank for rank in ranks if rank not in needed]
    room = SHOWN_RANKS - len(needed)
    shown = {rank.rank for rank in (*needed, *others[:room])}
    return sorted(ranks, key=lambda rank: rank.rank not in shown)


def balance_text(plan: Plan) -> str:
    ratios = {
        "memory": imbalance([used_bytes(rank) for rank in plan.ranks]),
        "estimated time": imbalance([rank.estimated_ms for rank in plan.ranks]),
        "lookups": imbalance([rank.lookups for rank in plan.ranks]),
        "lookup time": imbalance([rank.lookup_ms for rank in plan.ranks]),
    }
    return ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio)


def _place(placement: dict[str, Any]) -> str:
    if not placement:
        return "(none)"
    kind = placement_text(placement["sharding_type"], placement["compute_kernel"])
    return f"{kind} on {format_ranks(placement['ranks'])}"


def print_moves(moves: list[Move], sides: tuple[str, str], everything: bool) -> None:
    terminal.heading(f"{count(len(moves), 'table')} moved")
    if moves:
        rows = [
            [
                f"{m.name} !" if m.changes_optimizer_keys else m.name,
                _place(m.before),
                _place(m.after),
            ]
            for m in moves
        ]
        terminal.table(["table", *sides], rows, None if everything else _SHOWN_MOVES)
    if flagged := [move.name for move in moves if move.changes_optimizer_keys]:
        terminal.say(
            f"! {listing(flagged)}: a move to or from data_parallel changes the optimizer state's"
            " keys, so a checkpoint's optimizer state will not load as it is.",
            fg="yellow",
        )


def print_ranks(changes: list[RankChange], before: Plan, after: Plan, everything: bool) -> None:
    lookups = "lookups" if after.applied_by else "est. lookups"
    columns = {
        "est. size": (ESTIMATED_SIZE, size),
        "est. ms": (ESTIMATED_TIME, number),
        "allocated": (ALLOCATED, size),
        lookups: (LOOKUPS, number),
        "lookup ms" if after.applied_by else "expected ms": (LOOKUP_TIME, number),
    }

    def cell(change: RankChange, field: str, show: Any) -> str:
        old, new = show(change.before.get(field)), show(change.after.get(field))
        is_unknown_after = change.after and new == "-"
        return new if old == new or is_unknown_after or not change.before else f"{old} -> {new}"

    if len(changes) > SHOWN_RANKS and not everything:
        was_busiest = [rank.rank for rank in busiest_first(before)[:1]]
        place = {rank.rank: at for at, rank in enumerate(busiest_first(after, was_busiest))}
        changes = sorted(changes, key=lambda change: place.get(change.rank, len(place)))
    rows = [[c.rank, *(cell(c, *column) for column in columns.values())] for c in changes]
    terminal.table(["rank", *columns], rows, None if everything else SHOWN_RANKS)
    terminal.say("Balance (the highest rank over the mean):")
    terminal.fields([("  before", balance_text(before)), ("  after", balance_text(after))])
