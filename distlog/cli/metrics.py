import fnmatch
import itertools

import click

from distlog.analysis.record import Record
from distlog.analysis.training.layers import layers
from distlog.analysis.training.metrics import (
    Metric,
    MetricSeries,
    Spread,
    across_ranks,
    all_metrics,
    each_series,
)
from distlog.analysis.wording import listing, metric_value
from distlog.cli import drawing, layer_text, terminal
from distlog.cli.sql import print_csv
from distlog.events.ranks import format_ranks, name_ranks
from distlog.merge.database import literal
from distlog.store.layout import RunError

_SHOWN_SERIES, _SHOWN_CHARTS = 40, 4
_SPARKLINE_COLUMNS = 24
_SHORT_NAME = 16  # characters; longer names take half of the sparkline's room
_CSV_COLUMNS = ["name", "attempt", "rank", "first_step", "step", "count", "value", "min", "max"]


@click.command("metrics")
@terminal.run_argument
@click.option(
    "--name",
    "patterns",
    multiple=True,
    help="Draw these metrics or weights, such as loss or 'eval/*'.",
)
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
    record = terminal.open_record(run)
    terminal.check_ranks(record, ranks)
    metrics = list(dict.fromkeys(metric.name for metric in record.derived(all_metrics)))
    named = [name for name in metrics if _matches(name, patterns)]
    shown = attempt
    if shown is None:
        shown = max((one.number for one in record.manifest.attempts), default=0)
    weights = [one for one in layers(record, shown, ranks) if _matches(one.name, patterns)]
    if metrics and not (named or weights):
        raise RunError(
            f"no metric matches {listing(patterns)}. The metrics are {listing(metrics, 12)}."
        )
    where = f"name IN [{', '.join(map(literal, named))}]"
    where += f" AND rank IN {ranks}" if ranks else ""
    where += f" AND attempt = {attempt}" if attempt is not None else ""
    if as_json:
        series = list(map(_as_json, each_series(record, where)))
        of_weights = [layer_text.as_json(one, shown) for one in weights]
        terminal.print_json({"series": series, "weights": of_weights})
    elif as_csv:
        rows = (
            (s.name, s.attempt, s.rank, w.first_step, w.last_step, w.values, w.mean, w.min, w.max)
            for s in each_series(record, where)
            for w in s.windows
        )
        asked_for = (layer_text.as_csv(one, shown) for one in weights if patterns)
        print_csv(_CSV_COLUMNS, itertools.chain(rows, *asked_for))
    elif (chosen := all_metrics(record, where)) or weights:
        if chosen:
            _print(record, chosen, where, bool(patterns), everything)
        if weights:
            layer_text.print_layers(weights, bool(patterns), everything)
    else:
        terminal.say(
            "There are no metrics: the job ran no backward pass on a loss, and logged no metric."
        )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return not patterns or any(name == p or fnmatch.fnmatchcase(name, p) for p in patterns)


def _as_json(series: MetricSeries) -> dict[str, object]:
    about = {name: getattr(series, name) for name in ("name", "source", "attempt", "rank")}
    fields = ("first_step", "last_step", "values", "mean", "min", "max")
    windows = [{f: getattr(w, f) for f in fields} for w in series.windows if w.values > 1]
    return about | {"points": [(w.last_step, w.mean) for w in series.windows], "windows": windows}


def _print(
    record: Record, chosen: list[Metric], where: str, are_named: bool, everything: bool
) -> None:
    last = max(metric.attempt for metric in chosen)
    metrics = [metric for metric in chosen if metric.attempt == last]
    curves = across_ranks(record, max(terminal.width() - drawing.MARGIN, 1), where)
    for metric in metrics[: None if everything else _SHOWN_CHARTS if are_named else 1]:
        whose = f"{'the mean of ' if metric.ranks[1:] else ''}{name_ranks(metric.ranks)}"
        drawing.print_chart(f"{metric.name}, {whose}", curves[metric.name, last])
    headers = ["metric", "ranks", "steps", "first", "last", "min", "max", "trend"]
    has_long_names = any(len(metric.name) > _SHORT_NAME for metric in metrics)
    courses = across_ranks(record, _SPARKLINE_COLUMNS // (2 if has_long_names else 1), where)
    rows = [_row(metric, courses[metric.name, last]) for metric in metrics]
    terminal.table(headers, rows, None if everything else _SHOWN_SERIES)
    if len(metrics) < len(chosen):
        terminal.say(f"This is attempt {last}; --attempt picks another.")
    if not are_named and len(metrics) > 1:
        terminal.say(
            "--name NAME draws another metric. A rate or scale is recorded only when it changes."
        )


def _row(metric: Metric, course: list[Spread]) -> list[str]:
    return [
        metric.name,
        format_ranks(metric.ranks),
        "-".join(map(str, sorted({metric.first_step, metric.last_step}))),
        *map(metric_value, (metric.first, metric.last, metric.min, metric.max)),
        drawing.sparkline(course),
    ]
