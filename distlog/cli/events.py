import sys

import click

from distlog.cli import terminal
from distlog.merge.lines import printable_json


@click.command("events")
@terminal.run_argument
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    help="Only events of this kind, such as log or 'torchrec.*'. Repeatable.",
)
@terminal.rank_option
@terminal.step_option
@terminal.attempt_option
@click.option("--json", is_flag=True, expose_value=False, hidden=True)
def command(
    run: str | None,
    kinds: tuple[str, ...],
    ranks: list[int],
    steps: tuple[int, int] | None,
    attempt: int | None,
) -> None:
    """Print events as JSON, one a line. An event that ranks share is printed once."""
    record = terminal.open_record(run)
    terminal.check_ranks(record, ranks)
    for event in record.events(kinds, ranks, steps, attempt):
        sys.stdout.buffer.write(printable_json(event).encode() + b"\n")
    sys.stdout.flush()
