import click

from distlog.analysis.plans.diff import diff
from distlog.analysis.wording import count, listing
from distlog.cli import terminal
from distlog.cli.plan_text import choose, print_moves, print_ranks

_SHOWN_INPUTS = 12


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
        rows = [[c.name, *c.texts()] for c in found.inputs]
        terminal.table(["input", "A", "B"], rows, None if everything else _SHOWN_INPUTS)
    failed = [name for name, sourced in (("A", before), ("B", after)) if sourced.plan.error]
    if failed:
        terminal.heading(
            f"The planner found no plan in {listing(failed)}; `distlog doctor` says why."
        )
        return
    print_moves(found.tables, ("A", "B"), everything)
    if found.tables or any(change.before != change.after for change in found.ranks):
        terminal.heading("Per rank, from A to B")
        print_ranks(found.ranks, before.plan, after.plan, everything)
    if found.gain:
        terminal.heading(f"B was given {found.gain.file}")
        terminal.fields(found.gain.facts())
