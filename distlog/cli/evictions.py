import click

from distlog.analysis.evictions import evictions
from distlog.cli import terminal


@click.command("evictions")
@terminal.run_argument
@terminal.json_option
def command(run: str | None, as_json: bool) -> None:
    """Show the rows that ITEP evicted from each table."""
    tables = evictions(terminal.open_record(run))
    if as_json:
        terminal.print_json({"tables": tables})
    elif not tables:
        terminal.say("This run has no pruned table.")
    else:
        terminal.table(
            ["table", "method", "rows", "ids", "passes", "evicted"],
            [
                [
                    t.name,
                    t.method,
                    f"{t.rows:,}",
                    f"{t.logical_rows:,}",
                    len(t.passes),
                    t.evicted_rows,
                ]
                for t in tables
            ],
        )
