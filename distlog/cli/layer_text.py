"""Prints each weight's gradient norm and relative update, for `distlog metrics`."""

from collections.abc import Iterator

from distlog.analysis.training.layers import GRADIENT, UPDATE, Layer, typical_update
from distlog.analysis.training.metrics import Spread
from distlog.cli import drawing, terminal

_EXTREMES = 3  # the weights that move least, and as many that move most
_SHOWN_NAMED, _SHOWN_CHARTS = 40, 2
_SPARKLINE_COLUMNS = 12


def print_layers(layers: list[Layer], are_named: bool, everything: bool) -> None:
    if are_named and len(layers) <= _SHOWN_CHARTS:
        for layer in layers:
            for title in (GRADIENT, UPDATE):
                if curve := _curve(layer, title):
                    drawing.print_chart(f"{layer.name}, {title}", curve)
    shown, title = layers, "Each weight's gradient norm, and its update as a share of its own norm"
    if not (are_named or everything) and len(layers) > 2 * _EXTREMES:
        ordered = sorted(layers, key=lambda layer: typical_update(layer.updates))
        shown = ordered[:_EXTREMES] + ordered[-_EXTREMES:]
        title = f"The weights that move least and most, of {len(layers):,}; --all shows them all"
    terminal.heading(title)
    headers = ["weight", "last gradient", "typical update", "last update", "trend of updates"]
    most = None if everything else _SHOWN_NAMED
    terminal.table(headers, list(map(_row, shown)), most)


def _curve(layer: Layer, title: str) -> list[Spread]:
    return [Spread(step, value, value, value, step, step) for step, value in layer.series(title)]


def _row(layer: Layer) -> list[str]:
    last, curve = layer.updates[-1], _curve(layer, UPDATE)
    figures = (last.gradient, typical_update(layer.updates), last.relative)
    course = drawing.sparkline(curve[:: -(len(curve) // _SPARKLINE_COLUMNS + 1)][::-1])
    return [layer.name, *("-" if one is None else f"{one:.3g}" for one in figures), course]


def as_json(layer: Layer, attempt: int) -> dict[str, object]:
    about = {"name": layer.name, "attempt": attempt}
    return about | {"gradient_norm": layer.series(GRADIENT), "update": layer.series(UPDATE)}


def as_csv(layer: Layer, attempt: int) -> Iterator[tuple[object, ...]]:
    """Yields rows in the columns of a metric's, with no rank since they hold for all."""
    for prefix, title in (("gradient_norm", GRADIENT), ("update", UPDATE)):
        for step, value in layer.series(title):
            yield f"{prefix}/{layer.name}", attempt, None, step, step, 1, value, value, value
