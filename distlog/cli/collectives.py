import click
from msgspec.structs import asdict

from distlog.analysis.collectives import folding, reading
from distlog.analysis.findings.failed import collective_mismatch
from distlog.analysis.layout import axes
from distlog.analysis.wording import count
from distlog.cli import doctor, terminal
from distlog.events.ranks import name_ranks
from distlog.store.layout import RunError

_POSITIONS, _JSON_POSITIONS, _GROUPS, _COLUMNS = 8, 64, 4, 3


@click.command("collectives")
@terminal.run_argument
@terminal.rank_option
@terminal.attempt_option
@terminal.all_option
@terminal.json_option
def command(
    run: str | None, ranks: list[int], attempt: int | None, everything: bool, as_json: bool
) -> None:
    """Show the ranks' latest collectives side by side, around the first difference."""
    record = terminal.open_record(run)
    terminal.check_ranks(record, ranks)
    by_attempt = record.derived(reading.ledgers_of)
    number = max(by_attempt) if attempt is None else attempt
    if number not in by_attempt:
        raise RunError(f"this run has no attempt {attempt}: its last is {max(by_attempt)}.")
    difference = record.derived(reading.differences).get(number)
    most = None if everything else _JSON_POSITIONS if as_json else _POSITIONS
    groups = folding.fold(by_attempt[number], difference, most)
    groups = [group for group in groups if not ranks or set(ranks) & set(group.ranks)]
    layout = record.derived(axes.by_attempt)[number]
    if as_json:
        named = [asdict(group) | {"axis": layout.axis_of(group.ranks)} for group in groups]
        terminal.print_json({"groups": named})
        return
    if not groups:
        terminal.say("This run has no collective on record.")
    elif difference and not difference.ran_out:
        doctor.headline(collective_mismatch.finding_of(difference))
    elif all(group.differs_at is None for group in groups):
        terminal.say("The ranks' calls agree.")
    elif record.is_running and number == max(by_attempt):
        terminal.say("The job is still running, so a rank that is behind may yet catch up.")
    shown = groups if everything else groups[:_GROUPS]
    for group in shown:
        chosen = [[rank] for rank in ranks if rank in group.ranks]
        _print_group(group, layout.axis_of(group.ranks), chosen)
    if len(shown) < len(groups):
        terminal.say(f"... and {count(len(groups) - len(shown), 'more group')}; --all shows them.")


def _print_group(group: folding.FoldedGroup, axis: str | None, chosen: list[list[int]]) -> None:
    title = f"{group.title}, on {group.backend}" if group.backend else group.title
    terminal.heading(f"{title}, along the {axis} axis" if axis else title)
    sets = chosen[:_COLUMNS] or folding.columns(group, _COLUMNS)
    rows = [
        [f"> {position}" if position == group.differs_at else position, *cells]
        for position, cells in folding.side_by_side(group, sets)
    ]
    terminal.table(["position", *map(name_ranks, sets)], rows)
    if any(len(ranks) > 1 for ranks in sets):
        terminal.say(
            "Each column shows the calls of its first rank; --rank picks other ranks.", dim=True
        )
