import fnmatch
import math

import click

from distlog.analysis.training.metrics import Series, across_ranks, all_series, by_name
from distlog.analysis.wording import listing
from distlog.cli import drawing, terminal
from distlog.cli.sql import print_csv
from distlog.events.ranks import format_ranks, name_ranks
from distlog.store.layout import RunError

_SHOWN_SERIES, _SHOWN_CHARTS = 40, 4
_SPARKLINE_COLUMNS = 24
_CSV_COLUMNS = ["name", "attempt", "rank", "first_step", "step", "count", "value", "min", "max"]


@click.command("metrics")
@terminal.run_argument
@click.option("--name", "patterns", multiple=True, help="Draw these, such as loss or 'eval/*'.")
@terminal.rank_option
@terminal.attempt_option
@terminal.all_option
@terminal.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    run: str | None,
    patterns: tuple[str, ...],
    ranks: list[int],
    attempt: int | None,
    everything: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Draw the loss, learning rates and other metrics."""
    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv.")
    record = terminal.open_record(run, may_skim=not (ranks or everything or as_json or as_csv))
    terminal.check_ranks(record, ranks)
    known = all_series(record)
    named = [one for one in known if not patterns or any(_matches(one, p) for p in patterns)]
    if known and not named:
        raise RunError(
            f"no metric matches {listing(patterns)}; there are {listing(by_name(known), 12)}."
        )
    chosen = [s for s in named if attempt in (None, s.attempt) and (not ranks or s.rank in ranks)]
    if as_json:
        terminal.print_json({"series": list(map(_as_json, chosen))})
    elif as_csv:
        rows = (
            (s.name, s.attempt, s.rank, w.first_step, w.last_step, w.values, w.mean, w.min, w.max)
            for s in chosen
            for w in s.windows
        )
        print_csv(_CSV_COLUMNS, rows)
    elif chosen:
        _print(chosen, bool(patterns), everything)
        terminal.tell_of(record.skim)
    else:
        terminal.say("There are no metrics here: no backward pass on a loss, and none logged.")


def _matches(series: Series, pattern: str) -> bool:
    return series.name == pattern or fnmatch.fnmatchcase(series.name, pattern)


def _as_json(series: Series) -> dict[str, object]:
    about = {name: getattr(series, name) for name in ("name", "source", "attempt", "rank")}
    fields = ("first_step", "last_step", "values", "mean", "min", "max")
    windows = [{f: getattr(w, f) for f in fields} for w in series.windows if w.values > 1]
    return about | {"points": series.points, "windows": windows}


def _print(series: list[Series], are_named: bool, everything: bool) -> None:
    last = max(one.attempt for one in series)
    groups = by_name(one for one in series if one.attempt == last)
    for name in list(groups)[: None if everything else _SHOWN_CHARTS if are_named else 1]:
        _print_chart(name, groups[name])
    headers = ["metric", "ranks", "steps", "first", "last", "min", "max", "course"]
    rows = [_row(name, of_name) for name, of_name in groups.items()]
    terminal.table(headers, rows, None if everything else _SHOWN_SERIES)
    if any(one.attempt != last for one in series):
        terminal.say(f"This is attempt {last}; --attempt picks another.")
    if not are_named and len(groups) > 1:
        terminal.say("--name NAME draws another. A rate or scale is recorded only when it changes.")


def _print_chart(name: str, series: list[Series]) -> None:
    ranks = [one.rank for one in series]
    what = f"the mean of {name_ranks(ranks)}" if ranks[1:] else name_ranks(ranks)
    terminal.say(f"{name}, {what}", bold=True)
    for line in drawing.chart(
        across_ranks(series, terminal.width() - drawing.MARGIN), terminal.width()
    ):
        click.echo(line)
    click.echo()


def _row(name: str, series: list[Series]) -> list[str]:
    windows = [window for one in series for window in one.windows]
    finite = [window for window in windows if math.isfinite(window.mean)]
    steps = sorted({min(w.first_step for w in windows), max(w.last_step for w in windows)})
    figures = [sum(one.windows[end].mean for one in series) / len(series) for end in (0, -1)]
    figures.append(min((window.min for window in finite), default=math.nan))
    figures.append(max((window.max for window in finite), default=math.nan))
    return [
        name,
        format_ranks(one.rank for one in series),
        "-".join(map(str, steps)),
        *(f"{figure:.4g}" for figure in figures),
        drawing.sparkline(across_ranks(series, _SPARKLINE_COLUMNS)),
    ]
