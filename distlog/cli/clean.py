import os
import re
from pathlib import Path

import click
import msgspec

from distlog.analysis.locate import default_directory
from distlog.analysis.retention import Choice, Limits, beyond, remove
from distlog.analysis.wording import count, listing, size
from distlog.cli import terminal
from distlog.events.urls import is_url
from distlog.settings import parse_bytes, unquoted

_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("w", "week"), 7 * 86400),
}


def _age(text: str) -> float:
    """Reads an age. It refuses a bare number (seconds or days?) and M (minutes or months?)."""
    match = re.fullmatch(r"(\d*\.?\d+)\s*([a-zA-Z]+?)s?", text.strip())
    if not match or match[2] == "M" or match[2].lower() not in _UNIT_SECONDS:
        raise ValueError(f"{text!r} is not an age such as 30m, 12h, 7d or 2w")
    return float(match[1]) * _UNIT_SECONDS[match[2].lower()]


def _size(text: str) -> int:
    """Reads a size. It refuses a bare 50, since nobody means 50 bytes and all runs would go."""
    if 0 < (amount := parse_bytes(text)) < 1000 and text.strip()[-1].isdigit():
        raise ValueError(f"{text!r} needs a unit, as in {text.strip()}GB")
    return amount


@click.command("clean")
@click.argument("directory", required=False)
@click.option("--keep", type=click.IntRange(0), metavar="N", help="Keep the newest N runs.")
@click.option(
    "--older-than",
    "age",
    callback=terminal.parsed_by(_age),
    metavar="AGE",
    help="The age limit, such as 12h, 7d or 2w.",
)
@click.option(
    "--max-size",
    callback=terminal.parsed_by(_size),
    metavar="SIZE",
    help="The size limit of all runs together, such as 50GB.",
)
@click.option(
    "--yes", is_flag=True, help="Remove the runs. Without this flag, they are only listed."
)
@terminal.json_option
def command(
    directory: str | None,
    keep: int | None,
    age: float | None,
    max_size: int | None,
    yes: bool,
    as_json: bool,
) -> None:
    """List the runs in DIRECTORY that are beyond any of the limits, and remove them with --yes.

    A job that is running, and whatever distlog did not write, always stay.
    """
    if (keep, age, max_size) == (None, None, None):
        raise click.UsageError("name a limit: --keep N, --older-than AGE or --max-size SIZE.")
    if is_url(directory or unquoted(os.environ.get("DISTLOG_DIR", ""))):
        raise click.UsageError("clean takes a directory, not a URL.")
    path = Path(directory).expanduser() if directory else default_directory()
    choice = beyond(path, Limits(keep, age, max_size))
    if yes:
        remove(choice)
    if as_json:
        terminal.print_json(msgspec.structs.asdict(choice) | {"removed": yes})
    else:
        _sum_up(choice, path, is_removed=yes)


def _sum_up(choice: Choice, directory: Path, is_removed: bool) -> None:
    runs = choice.runs
    if runs:
        rows = [
            [Path(run.path).name, size(run.size_bytes), run.reason, listing(run.kept, most=3)]
            for run in runs
        ]
        terminal.table(["run", "size", "beyond", "not distlog's, and kept"], rows)
    for skipped in choice.skipped:
        terminal.say(f"Skipped {Path(skipped.path).name}: {skipped.reason.rstrip('.')}.")
    if choice.running:
        running = count(len(choice.running), "run")
        terminal.say(f"Left alone: {running} whose job may still be running.")
    total = f"{count(len(runs), 'run')} of {size(sum(run.size_bytes for run in runs))}"
    if not runs:
        terminal.say(f"There is nothing to remove in {directory}.")
    else:
        terminal.say(f"Removed {total}." if is_removed else f"--yes removes {total}.")
