import csv
import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from distlog.analysis.locate import find_runs
from distlog.analysis.record import Record
from distlog.analysis.sql import Answer, ask
from distlog.cli import terminal
from distlog.merge.lines import printable

_FORMULA = re.compile(r"\s*[-=+@\uff0b\uff0d\uff1d\uff20]|[\t\r]")  # also in full width
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_SHOWN = 1000
_READABLE = 20  # where columns would be narrower than this, each row becomes a list


@click.command("sql")
@click.argument("words", nargs=-1, metavar="[RUN] QUERY")
@click.option("--all", "everything", is_flag=True, help="Every run in DISTLOG_DIR, or in RUN.")
@terminal.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(words: tuple[str, ...], everything: bool, as_json: bool, as_csv: bool) -> None:
    """Query one run or all of them with DuckDB's SQL.

    The views are runs, workers, events, logs, plans, shards, estimates, evictions, steps, tensors
    and findings. 'DESCRIBE shards' lists a view's columns. A QUERY of - is read from stdin.
    """
    if len(words) not in (1, 2) or (len(words) == 1 and os.path.isdir(words[0])):
        raise click.UsageError("expected one query in quotes, such as: distlog sql 'FROM runs'")
    if as_json and as_csv:
        raise click.UsageError("choose either --json or --csv.")
    run = words[0] if len(words) == 2 else None
    query = sys.stdin.read() if words[-1] == "-" else words[-1]
    runs: list[Record | Path] = [*find_runs(run)] if everything else [terminal.open_record(run)]
    with ask(runs, query, _skip if everything else None) as answer:
        if as_csv:
            print_csv(answer.columns, answer.rows)
        else:
            (_print_json if as_json else _print_table)(answer)
    sys.stdout.flush()


def _skip(run: Path, error: Exception) -> None:
    click.echo(printable(f"distlog: skipped {run.name}: {' '.join(str(error).split())}"), err=True)


def _print_json(answer: Answer) -> None:
    before = "["
    for row in answer.dicts():
        sys.stdout.write(f"{before}\n  {terminal.json_text(row)}")
        before = ","
    sys.stdout.write("[]\n" if before == "[" else "\n]\n")


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    shown = printable if sys.stdout.isatty() else str
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in itertools.chain([columns], rows):
        writer.writerow(["" if value is None else shown(_csv_cell(value)) for value in row])


def _csv_cell(value: Any) -> str:
    """A spreadsheet runs text that looks like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return _text(value)


def _text(value: Any) -> str:
    is_json = isinstance(value, list | dict | bool | float)
    return terminal.json_text(value).strip('"') if is_json else str(value)


def _print_table(answer: Answer) -> None:
    rows = [list(map(_cell, row)) for row in itertools.islice(answer.rows, _SHOWN + 1)]
    widths = [max(map(len, column)) + 2 for column in zip(answer.columns, *rows, strict=True)]
    if rows and sum(min(width, _READABLE) for width in widths) > terminal.width():
        for number, row in enumerate(rows[:_SHOWN], 1):
            terminal.heading(f"row {number}")
            terminal.fields(zip(answer.columns, row, strict=True))
    elif answer.columns:
        terminal.table(answer.columns, rows[:_SHOWN])
    if len(rows) > _SHOWN:
        terminal.say(f"These are the first {_SHOWN:,} rows; --csv and --json print them all.")
    elif answer.columns and not rows:
        terminal.say("No rows.")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    # A table leaves out a column that looks empty, but the user asked for this one.
    return "NULL" if value is None else repr(value) if value in ("", "-") else _text(value)
