import csv
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from distlog.analysis.locate import find_runs, named_run
from distlog.analysis.record import Record
from distlog.analysis.sql import VIEWS, Answer, ask, parses
from distlog.analysis.wording import listing
from distlog.cli import terminal
from distlog.events.urls import is_url, public
from distlog.merge.lines import printable

_FORMULA = re.compile(r"\s*[-=+@\uff0b\uff0d\uff1d\uff20]|[\t\r]")  # also in full width
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_NAME = re.compile(r"[\w.~/-]+")
_SHOWN = 1000
_READABLE = 20  # where columns would be narrower than this, each row becomes a list
_EXAMPLE = "'FROM runs'"
_HELP = f"""Query one run or all of them with DuckDB's SQL.

The views are {listing(VIEWS, most=len(VIEWS))}. 'DESCRIBE shards' lists a view's columns. A QUERY
of - is read from stdin.
"""


@click.command("sql", help=_HELP)
@click.argument("words", nargs=-1, metavar="[RUN] QUERY")
@click.option(
    "--all", "everything", is_flag=True, help="Query every run in DISTLOG_DIR, or in RUN."
)
@terminal.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(words: tuple[str, ...], everything: bool, as_json: bool, as_csv: bool) -> None:
    if len(words) > 2:
        raise click.UsageError(f"expected one query in quotes, such as: distlog sql {_EXAMPLE}")
    if not words or (len(words) == 1 and _is_a_run(words[0])):
        given = ["distlog", "sql", *(["--all"] if everything else []), *map(public, words)]
        example = f"{printable(shlex.join(given))} {_EXAMPLE}"
        raise click.UsageError(f"the query is missing. Give it last, as in: {example}")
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


def _is_a_run(word: str) -> bool:
    """Tells a run, even a mistyped one, from a query: a name or a path that is no SQL is a run."""
    if os.path.isdir(word):
        return True
    if word == "-" or parses(word):
        return False
    return bool(is_url(word) or _NAME.fullmatch(word) or os.path.exists(word) or named_run(word))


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
