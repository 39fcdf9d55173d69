"""Holds what the commands share: opening a run, options, and printing."""

import contextlib
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from distlog.analysis.findings.finding import wrap
from distlog.analysis.locate import find_run
from distlog.analysis.record import Record
from distlog.cli import columns
from distlog.events.ranks import parse_ranks
from distlog.merge.lines import printable
from distlog.merge.spools import Spools
from distlog.store.layout import RunError

# Following a job ends after this, if it was killed with its launcher. A restart takes less.
QUIET_SECONDS = 60


def _parse_steps(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,18})(?:\s*(-|:|\.\.)\s*(\d{1,18})?)?", text.strip())
    if not match or int(match[3] or match[1]) < int(match[1]):
        raise ValueError(f"{text!r} is not a step or a range such as 10-20 or 10-")
    return int(match[1]), int(match[3] or (1 << 62 if match[2] else match[1]))


def parsed_by(
    parse: Callable[[str], Any], default: Any = None
) -> Callable[[object, object, str | None], Any]:
    """Makes an option's callback. With `parse` as its type, click 8.2 would drop the reason."""

    def callback(context: object, parameter: object, text: str | None) -> Any:
        try:
            return default if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error

    return callback


run_argument = click.argument("run", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
all_option = click.option("--all", "everything", is_flag=True, help="Show every row.")
rank_option = click.option(
    "--rank",
    "ranks",
    callback=parsed_by(parse_ranks, []),
    help="Only these ranks, such as 1 or 0-3,8.",
)
step_option = click.option(
    "--step",
    "steps",
    callback=parsed_by(_parse_steps),
    help="Only these steps, such as 5, 10-20 or 10-.",
)
attempt_option = click.option("--attempt", type=int, help="Only this attempt, counted from 0.")


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Shows a bar from the first report of partial progress on, so quick work shows none."""
    with contextlib.ExitStack() as stack:
        bars: list[Any] = []

        def report(done: float) -> None:
            if not bars and done < 1 and sys.stderr.isatty():
                bar: Any = click.progressbar(length=100, label=label, file=sys.stderr)
                bars.append(stack.enter_context(bar))
            for bar in bars:
                bar.update(round(done * 100) - bar.pos)

        yield report


def open_record(run: str | Path | Spools | None, force: bool = False) -> Record:
    found = run if isinstance(run, Spools) else find_run(run)
    with progress_bar("merging") as report:
        return Record(found, on_progress=report, force=force, keeps_derived=True)


def check_ranks(record: Record, ranks: list[int]) -> None:
    size = record.manifest.most_ranks
    if ranks and ranks[0] >= size:
        raise RunError(f"this run has no rank {ranks[0]}: its world size is {size}.")


def width() -> int:
    return shutil.get_terminal_size((100, 0)).columns if sys.stdout.isatty() else 100


def json_text(data: Any, indent: int | None = None) -> str:
    """Non-finite numbers become the strings NaN, Infinity and -Infinity."""
    plain = msgspec.to_builtins(data, str_keys=True, enc_hook=str)
    return json.dumps(json.loads(json.dumps(plain), parse_constant=str), indent=indent)


def print_json(data: Any) -> None:
    click.echo(json_text(data, indent=2))


def say(text: str = "", indent: str = "", **style: Any) -> None:
    click.secho(wrap(text, indent, width()), **style)


def heading(text: str) -> None:
    click.echo()
    say(text, bold=True)


def fields(pairs: Iterable[tuple[str, str]]) -> None:
    shown = [(name, text) for name, text in pairs if text]
    column = max((len(name) for name, _ in shown), default=0) + 2
    for name, text in shown:
        say(" ".join(text.splitlines()), name.ljust(column))


def table(
    headers: Sequence[str], rows: Sequence[Sequence[object]], most: int | None = None
) -> None:
    """Leaves out empty columns, and wraps the widest ones rather than cutting them."""
    cells = [[printable(str(c)).replace("\n", "\\n").expandtabs() for c in r] for r in rows[:most]]
    kept = [i for i in range(len(headers)) if any(row[i] not in ("", "-") for row in cells)]
    kept = kept or list(range(len(headers)))
    titles = [printable(headers[i]).replace("\n", "\\n") for i in kept]
    head, body = columns.lay_out(titles, [[row[i] for i in kept] for row in cells], width())
    for line in head:
        click.secho(line, dim=True)
    for line in body:
        click.echo(line)
    if len(rows) > len(cells):
        say(f"... and {len(rows) - len(cells):,} more; --all shows them.")


def arguments_text(settings: dict[str, Any]) -> str:
    def short(value: Any) -> str:
        if isinstance(value, dict) and len(value) == 1 and {"class", "function"} & value.keys():
            return str(*value.values())
        return str(value)

    return ", ".join(f"{name}={short(value)}" for name, value in settings.items())
