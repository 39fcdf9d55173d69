"""Draws the loss and other metrics over the steps, with the band across ranks."""

import collections
import itertools
import math
from typing import Any

from distlog.analysis.findings import diagnose
from distlog.analysis.findings.finding import NOTE
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import (
    Metric,
    Spread,
    across_ranks,
    all_metrics,
    wants_log_scale,
)
from distlog.analysis.training.steps import last_step
from distlog.analysis.wording import count
from distlog.events.metrics import LOSS, UNTIL_CHANGED
from distlog.report import charts
from distlog.report.blocks import Chart, Section, View, fit

_MOST_POINTS, _MOST_MARKS, _VIEWS_BYTES = 400, 10, 1_500_000
_CAPTION = "The line is the mean, and the band the range over ranks and nearby steps."
_Mark = tuple[int, str, str]  # step, label and colour


def section(record: Record) -> Section:
    groups, curves = collections.defaultdict(list), across_ranks(record, _MOST_POINTS)
    for metric in record.derived(all_metrics):
        groups[metric.name].append((metric, curves[metric.name, metric.attempt]))
    made = Section("metrics", "Metrics", f"{count(len(groups), 'metric')} over the steps.")
    found = [f for f in diagnose(record) if f.severity != NOTE] if groups else []
    label = "{0.code}, attempt {0.attempt}" if len(record.manifest.attempts) > 1 else "{0.code}"
    marks = [(f.step, label.format(f), "--error") for f in found if f.step is not None]
    of_loss = [name for name, [(metric, _), *_] in groups.items() if metric.source == LOSS]
    others = [name for name in groups if name not in of_loss]
    for title, names in (("Loss", of_loss), ("Other metrics" if of_loss else "Metrics", others)):
        if views := fit((_view(record, name, groups[name], marks) for name in names), _VIEWS_BYTES):
            made.blocks.append(Chart(title, _CAPTION, views, menu=len(views) > 1))
        if len(views) < len(names):
            made.left_out.append(
                f"{len(views):,} of {len(names):,} metrics are drawn. `distlog metrics` has all."
            )
    return made


def _view(
    record: Record, name: str, attempts: list[tuple[Metric, list[Spread]]], marks: list[_Mark]
) -> View:
    holds = attempts[0][0].source in UNTIL_CHANGED
    data: list[dict[str, Any]] = []
    restarts: list[_Mark] = []
    spreads: list[Spread] = []
    for (metric, drawn), colour in zip(attempts, itertools.cycle(charts.COLOURS)):
        attempt = metric.attempt
        if holds:
            drawn.append(
                drawn[-1]._replace(step=max(last_step(record, attempt) or 0, drawn[-1].step))
            )
        if spreads:
            restarts.append((drawn[0].step, f"restart {attempt}", "--soft"))
        spreads += drawn
        label = f"attempt {attempt}" if len(attempts) > 1 else name
        data += _traces(drawn, label, colour, holds)
    if bad := [spread.step for spread in spreads if not math.isfinite(spread.mean)]:
        restarts.insert(0, (bad[0], "not finite", "--error"))
    view = charts.over_steps(
        name, {name: [(spread.step, None) for spread in spreads]}, charts.label(name)
    )
    view.data = data
    if marks:  # they widen the axis
        view.layout["xaxis"].pop("dtick", None)
    shown = [*marks[: _MOST_MARKS // 2], *restarts][:_MOST_MARKS]
    view.layout |= {"showlegend": len(data) > 3} | _marks(shown, spreads)
    finite = [spread for spread in spreads if math.isfinite(spread.min)]
    is_log = finite and wants_log_scale(min(s.min for s in finite), max(s.max for s in finite))
    if is_log:
        view.layout["yaxis"] |= {"type": "log", "dtick": 1}
    elif not holds:
        view.layout["yaxis"]["rangemode"] = "normal"
    return view


def _traces(spreads: list[Spread], label: str, colour: str, holds: bool) -> list[dict[str, Any]]:
    """`holds` is for a series that is recorded only when it changes."""
    shape = "hv" if holds else "linear"

    def trace(field: str, name: str, width: int) -> dict[str, Any]:
        values = (getattr(spread, field) for spread in spreads)
        return {
            "name": name,
            "x": [spread.step for spread in spreads],
            "y": [float(f"{value:.5g}") if math.isfinite(value) else None for value in values],
            "mode": "lines+markers" if width and len(spreads) < 30 else "lines",
            "line": {"color": colour, "width": width, "shape": shape},
            "showlegend": bool(width),
        }

    band = trace("max", "highest", 0) | {"fill": "tonexty"}
    return [trace("min", "lowest", 0), band, trace("mean", charts.label(label), 2)]


def _marks(marks: list[_Mark], spreads: list[Spread]) -> dict[str, Any]:
    steps = [spread.step for spread in spreads]
    middle = (min(steps) + max(steps)) / 2
    by_step: dict[int, _Mark] = {}
    for mark in marks:
        by_step.setdefault(mark[0], mark)
    shapes, labels = [], []
    for place, (step, text, colour) in enumerate(by_step.values()):
        line = {"color": colour, "width": 1, "dash": "dot"}
        shapes.append(
            {
                "type": "line",
                "x0": step,
                "x1": step,
                "y0": 0,
                "y1": 1,
                "yref": "paper",
                "line": line,
            }
        )
        side = "left" if step < middle else "right"  # so that the label stays inside the chart
        where = {"x": step, "y": 0.92 - 0.09 * place, "yref": "paper", "xanchor": side}
        look = {"showarrow": False, "font": {"color": colour}, "bgcolor": "--card", "opacity": 0.9}
        labels.append(where | look | {"text": text, "yanchor": "top"})
    return {"shapes": shapes, "annotations": labels}
