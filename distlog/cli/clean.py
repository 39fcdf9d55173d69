import os
import re
import shutil
from pathlib import Path

import click

from distlog.analysis.locate import default_directory
from distlog.analysis.retention import Limits, beyond
from distlog.analysis.wording import count, size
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
    """A bare number could mean seconds or days, and M minutes or months."""
    match = re.fullmatch(r"(\d*\.?\d+)\s*([a-zA-Z]+?)s?", text.strip())
    if not match or match[2] == "M" or match[2].lower() not in _UNIT_SECONDS:
        raise ValueError(f"{text!r} is not an age such as 30m, 12h, 7d or 2w")
    return float(match[1]) * _UNIT_SECONDS[match[2].lower()]


def _size(text: str) -> int:
    """Nobody means 50 bytes, and that would remove every run."""
    if 0 < (amount := parse_bytes(text)) < 1000 and text.strip()[-1].isdigit():
        raise ValueError(f"{text!r} needs a unit, as in {text.strip()}GB")
    return amount


@click.command("clean")
@click.argument("directory", required=False)
@click.option("--keep", type=click.IntRange(0), metavar="N", help="The newest N runs.")
@click.option(
    "--older-than",
    "age",
    callback=terminal.parsed_by(_age),
    metavar="AGE",
    help="Such as 12h, 7d or 2w.",
)
@click.option(
    "--max-size",
    callback=terminal.parsed_by(_size),
    metavar="SIZE",
    help="Of all runs together, such as 50GB.",
)
@click.option("--yes", is_flag=True, help="Remove them. Without it, they are only listed.")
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

    A job that is running, and a folder that is not a run, always stay.
    """
    if (keep, age, max_size) == (None, None, None):
        raise click.UsageError("name a limit: --keep N, --older-than AGE or --max-size SIZE.")
    if is_url(directory or unquoted(os.environ.get("DISTLOG_DIR", ""))):
        raise click.UsageError("clean takes a directory, not a URL.")
    path = Path(directory).expanduser() if directory else default_directory()
    found = beyond(path, Limits(keep, age, max_size))
    runs = [run for run in found if not run.is_running]
    running = [run.path for run in found if run.is_running]
    for run in runs if yes else ():
        shutil.rmtree(run.path)
    if as_json:
        listed = [{"path": r.path, "size_bytes": r.size_bytes, "reason": r.reason} for r in runs]
        terminal.print_json({"runs": listed, "removed": yes, "running": running})
        return
    if runs:
        rows = [[Path(run.path).name, size(run.size_bytes), run.reason] for run in runs]
        terminal.table(["run", "size", "beyond"], rows)
    if running:
        terminal.say(f"Left alone: {count(len(running), 'run')} whose job may still be running.")
    total = f"{count(len(runs), 'run')} of {size(sum(run.size_bytes for run in runs))}"
    if not runs:
        terminal.say(f"There is nothing to remove in {path}.")
    else:
        terminal.say(f"Removed {total}." if yes else f"--yes removes {total}.")
