from typing import Any

import click

from distlog.analysis.plans import Plan
from distlog.analysis.plans.diff import Change, Move, RankChange, diff
from distlog.analysis.wording import count, listing, number, size
from distlog.cli import terminal
from distlog.cli.plan import SHOWN_RANKS, balance_text, choose, placement_text
from distlog.events.ranks import format_ranks

_SHOWN_INPUTS, _SHOWN_MOVES = 12, 10


@click.command("diff")
@click.argument("a")
@click.argument("b")
@terminal.all_option
@terminal.json_option
def command(a: str, b: str, everything: bool, as_json: bool) -> None:
    """Compare the plans of runs A and B: inputs, tables that moved, and each rank."""
    records = terminal.open_record(a), terminal.open_record(b)
    before, after = map(choose, records)
    found = diff(before, after, (records[0].manifest.versions, records[1].manifest.versions))
    if as_json:
        terminal.print_json(found)
        return
    terminal.say(f"{count(len(found.inputs), 'input')} changed", bold=True)
    if found.inputs:
        rows = [[c.name, _value(c, c.before), _value(c, c.after)] for c in found.inputs]
        terminal.table(["input", "A", "B"], rows, None if everything else _SHOWN_INPUTS)
    failed = [name for name, traced in (("A", before), ("B", after)) if traced.plan.error]
    if failed:
        terminal.heading(
            f"The planner found no plan in {listing(failed)}; `distlog doctor` says why."
        )
        return
    print_moves(found.tables, ("A", "B"), everything)
    if found.tables or any(change.before != change.after for change in found.ranks):
        terminal.heading("Per rank, from A to B")
        print_ranks(found.ranks, before.plan, after.plan, everything)


def _value(change: Change, value: Any) -> str:
    if isinstance(value, dict) and "rows" in value:
        return f"{value['rows']:,} x {value['dim']}"
    if isinstance(value, int) and not isinstance(value, bool):
        return size(value) if change.name.endswith("_bytes") else f"{value:,}"
    return "(none)" if value is None else str(value)


def _place(placement: dict[str, Any]) -> str:
    if not placement:
        return "(none)"
    kind = placement_text(placement["sharding_type"], placement["compute_kernel"])
    return f"{kind} on {format_ranks(placement['ranks'])}"


def print_moves(moves: list[Move], sides: tuple[str, str], everything: bool) -> None:
    terminal.heading(f"{count(len(moves), 'table')} moved")
    if moves:
        rows = [
            [m.name + " !" * m.changes_optimizer_keys, _place(m.before), _place(m.after)]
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
        "est. size": ("estimated_device_bytes", size),
        "est. ms": ("estimated_ms", number),
        "allocated": ("allocated_bytes", size),
        lookups: ("lookups", number),
    }

    def cell(change: RankChange, field: str, show: Any) -> str:
        old, new = show(change.before.get(field)), show(change.after.get(field))
        return new if old == new or (change.after and new == "-") else f"{old} -> {new}"

    def shift(change: RankChange) -> int:
        old, new = (side.get("estimated_bytes") or 0 for side in (change.before, change.after))
        return -abs(new - old)

    if len(changes) > SHOWN_RANKS and not everything:
        changes = sorted(changes, key=shift)
    rows = [[c.rank, *(cell(c, *column) for column in columns.values())] for c in changes]
    terminal.table(["rank", *columns], rows, None if everything else SHOWN_RANKS)
    terminal.say("Balance, the largest rank over the mean:")
    terminal.fields([("  before", balance_text(before)), ("  after", balance_text(after))])
