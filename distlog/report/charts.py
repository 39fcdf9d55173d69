"""Builds Plotly figures as plain data. The page's script adds the theme."""

import html
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from distlog.merge.lines import printable
from distlog.report.blocks import ChartLine, View

COLOURS = tuple(f"--series-{number}" for number in range(1, 9))
SHARE = "share"  # as a unit, it is written in per cent
_MOST_BARS = 64  # beyond this many ranks a bar is thinner than the gap beside it
_DIGITS, _MOST_DIGITS = 5, 15
_LABEL_CHARACTERS = 48

T = TypeVar("T")
Values = Sequence[float | None]
Points = list[tuple[int | None, float | None]]  # step and value; None breaks the line


def label(text: str) -> str:
    """Shortens and escapes a label, since Plotly reads markup in it."""
    short = text if len(text) <= _LABEL_CHARACTERS else "…" + text[1 - _LABEL_CHARACTERS :]
    return html.escape(printable(short), quote=False)


def rounded(values: Values, scale: float = 1) -> list[float | None]:
    """Rounds to keep the page small, and gives None for a value that is not finite.

    It keeps five digits of the values' range, and all before the point, so that a slow rise shows.
    """
    finite = [v / scale if v is not None and math.isfinite(v) else None for v in values]
    known = [value for value in finite if value is not None] or [0]
    largest, extent = max(map(abs, known)), max(known) - min(known)
    varies = largest * 10**-_MOST_DIGITS < extent < largest  # less is the rounding of a mean
    digits = _DIGITS + (round(math.log10(largest / extent)) if varies else 0)

    def short(value: float) -> float:
        if 10**digits <= abs(value) < 10**_MOST_DIGITS:
            return round(value)
        return float(f"{value:.{min(digits, _MOST_DIGITS)}g}")

    return [None if value is None else short(value) for value in finite]


def with_words(values: Values) -> list[float | str | None]:
    """Rounds the values, and names those that are not finite, which JSON cannot hold."""
    words = {"nan": "NaN", "inf": "infinity", "-inf": "-infinity"}
    pairs = zip(values, rounded(values), strict=True)
    return [words.get(str(value)) if short is None else short for value, short in pairs]


def _layout(x_title: str, unit: str, legend: bool) -> dict[str, Any]:
    return {
        "xaxis": {"title": {"text": x_title}, "tickformat": ",d", "hoverformat": ",d"},
        "yaxis": {
            "title": {"text": unit},
            "rangemode": "tozero",
            "exponentformat": "e",
            "minexponent": 6,
        },
        "showlegend": legend,
    }


def by_rank(
    name: str,
    ranks: list[int],
    series: Mapping[str, Values],
    unit: str,
    *,
    scale: float = 1,
    stacked: bool = False,
    limits: Mapping[str, Values] | None = None,
) -> View:
    """Draws a bar for each rank and series, or lines if ranks are many. `limits` are dashed."""
    data: list[dict[str, Any]] = []
    for (title, values), colour in zip(series.items(), COLOURS, strict=False):
        trace: dict[str, Any] = {"type": "bar", "marker": {"color": colour}}
        if len(ranks) > _MOST_BARS:
            trace = {"mode": "lines", "line": {"color": colour, "width": 1.3, "shape": "hvh"}}
            trace |= {"stackgroup": "all"} if stacked else {}
        if any(value is not None for value in values):
            data.append(trace | {"name": label(title), "x": ranks, "y": rounded(values, scale)})
    edges = [ranks[0] - 0.5, ranks[-1] + 0.5]
    for (title, values), colour in zip((limits or {}).items(), ("--error", "--soft"), strict=False):
        if any(values):
            line = {"color": colour, "width": 1.5, "dash": "dash", "shape": "hvh"}
            x, y = [edges[0], *ranks, edges[1]], rounded([values[0], *values, values[-1]], scale)
            data.append({"name": title, "mode": "lines", "line": line, "x": x, "y": y})
            data[-1]["hoverinfo"] = "skip"
    layout = _layout("rank", unit, len(data) > 1)
    layout |= {
        "barmode": "stack" if stacked else "group",
        "bargap": 0.5 if len(ranks) < 4 else 0.25,
    }
    layout["xaxis"] |= {"range": edges} | ({"dtick": 1} if len(ranks) <= 12 else {})
    return View(name, data, layout)


def stacked(
    name: str, places: Sequence[float | str], series: Mapping[str, Values], title: str, unit: str
) -> View:
    """Draws a bar at each place. A series with no values is left out, but keeps its colour."""
    data = [
        {"type": "bar", "marker": {"color": colour}, "name": part, "x": places, "y": rounded(y)}
        for (part, y), colour in zip(series.items(), COLOURS, strict=False)
        if any(y)
    ]
    gap = 0.5 if len(places) < 4 else 0.15
    return View(name, data, _layout(title, unit, True) | {"barmode": "stack", "bargap": gap})


def over_steps(name: str, series: Mapping[str, Points], unit: str, along: str = "step") -> View:
    lines = [
        ChartLine(
            printable(title), colour, [x for x, _ in points], with_words([y for _, y in points])
        )
        for (title, points), colour in zip(series.items(), COLOURS, strict=False)
    ]
    layout = _layout(along, unit, False)
    if unit == SHARE:
        layout["yaxis"] |= {"tickformat": ".2~%"}
    return View(name, [], layout, lines=lines)


def thinned(items: list[T], most: int, weight: Callable[[T], float]) -> list[T]:
    """Keeps the first item, the last, and the heaviest of each equal span between them."""
    if len(items) <= most:
        return items
    inner, spans = items[1:-1], most - 2
    edges = [index * len(inner) // spans for index in range(spans + 1)]
    kept = (max(inner[low:high], key=weight) for low, high in itertools.pairwise(edges))
    return [items[0], *kept, items[-1]]
