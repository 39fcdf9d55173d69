"""Draws each weight's gradient norm and relative update over the sampled steps."""

import collections
import math

from distlog.analysis.record import Record
from distlog.analysis.training.layers import (
    GRADIENT,
    UPDATE,
    Layer,
    last_layers,
    spaced,
    typical_update,
)
from distlog.analysis.wording import count
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, View, cut, figure

_MOST_DRAWN, _MOST_LABELS = 200, 16
_CAPTIONS = {
    UPDATE: "The norm of one update, as a share of the weight's own norm.",
    GRADIENT: "The norm of the gradient that reached the optimizer, after any clipping.",
}


def section(record: Record) -> Section:
    layers = record.derived(last_layers)
    lead = f"What the optimizer did to {count(len(layers), 'weight')}, at sampled steps."
    made = Section("layers", "Layers", lead)
    if not layers:
        return made
    drawn = spaced(layers, _MOST_DRAWN)
    made.blocks.append(Chart("Over the steps", "", [_view(drawn, title) for title in _CAPTIONS]))
    if len(drawn) < len(layers):
        made.left_out.append(f"{len(drawn):,} of {len(layers):,} weights are drawn, evenly spaced.")
    columns = ["Weight", "Type", "Values", "Last gradient", "Typical update", "Last update"]
    made.add_grid("Weights", columns, map(_row, layers), command="distlog metrics --all")
    return made


def _view(layers: list[Layer], title: str) -> View:
    series = [dict(layer.series(title)) for layer in layers]
    steps = sorted({update.step for layer in layers for update in layer.updates})
    powers = [[_power(values.get(step, 0)) for step in steps] for values in series]
    known = [power for row in powers for power in row if power is not None] or [0]
    heatmap = {
        "type": "heatmap",
        "x": [str(step) for step in steps],
        "y": _labels(layers),
        "z": powers,
        "text": [[f"{values.get(step, 0):.3g}" for step in steps] for values in series],
        "zmin": math.floor(min(known)),
        "zmax": math.floor(max(known)) + 1,
        "colorscale": "Viridis",
        "colorbar": {"tickprefix": "1e", "dtick": 1, "thickness": 12, "outlinewidth": 0},
        "hoverongaps": False,
        "hovertemplate": "%{y}: %{text}<extra></extra>",
    }
    down = {"autorange": "reversed", "nticks": _MOST_LABELS, "showgrid": False}
    layout = {
        "xaxis": {"title": {"text": "sampled step"}, "type": "category"},
        "yaxis": {"title": {"text": ""}, "type": "category"} | down,
    }
    caption = f"{_CAPTIONS[title]} A cell is empty where the value is 0, not finite or not known."
    return View(title.capitalize(), [heatmap], layout, caption)


def _labels(layers: list[Layer]) -> list[str]:
    """Shortened names may be equal, and the axis would join their rows."""
    seen: collections.Counter[str] = collections.Counter()
    labels = []
    for layer in layers:
        label = charts.label(layer.name)
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return labels


def _power(value: float) -> float | None:
    return round(math.log10(value), 2) if 0 < value < math.inf else None


def _row(layer: Layer) -> Row:
    last = layer.updates[-1]
    figures = (last.gradient, typical_update(layer.updates), last.relative)
    about = [cut(layer.name, 200), layer.dtype, figure(layer.values)]
    return Row([*about, *(figure(one, "{:.3g}".format) for one in figures)])
