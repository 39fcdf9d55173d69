"""Draws a series with characters."""

import math
from collections.abc import Callable

import click

from distlog.analysis.training.metrics import Spread, wants_log_scale
from distlog.cli import terminal

MARGIN = 12
_HEIGHT = 10
_BARS = "▁▂▃▄▅▆▇█"
_MEAN, _RANGE, _NOT_FINITE = "•", "·", "!"


def _scale(low: float, high: float, levels: int) -> tuple[Callable[[float], int], bool]:
    """Returns a function from a value to its level, and whether the scale is logarithmic."""
    is_log = wants_log_scale(low, high)
    measure = math.log if is_log else lambda value: value / 2  # halves cannot overflow their span
    span = measure(high) - measure(low) or 1
    return lambda value: round((measure(value) - measure(low)) / span * (levels - 1)), is_log


def sparkline(spreads: list[Spread]) -> str:
    finite = [spread.mean for spread in spreads if math.isfinite(spread.mean)] or [0]
    level, _ = _scale(min(finite), max(finite), len(_BARS))
    bars = (_BARS[level(s.mean)] if math.isfinite(s.mean) else _NOT_FINITE for s in spreads)
    return "".join(bars) if len(spreads) > 1 else ""


def chart(spreads: list[Spread], width: int) -> list[str]:
    low = min((s.min for s in spreads if math.isfinite(s.min)), default=0)
    high = max((s.max for s in spreads if math.isfinite(s.max)), default=0)
    height = _HEIGHT if high > low else 1
    level, is_log = _scale(low, high, height)
    first, last = min(s.first_step for s in spreads), max(s.last_step for s in spreads)
    columns = min(max(width - MARGIN, 20), max(4 * (last - first) + 1, 20))
    rows = [[" "] * columns for _ in range(height)]
    for spread in spreads:
        column = (spread.step - first) * (columns - 1) // max(last - first, 1)
        if math.isfinite(spread.min):
            for row in range(level(spread.min), level(spread.max) + 1):
                rows[row][column] = _RANGE
        if math.isfinite(spread.mean):
            rows[level(min(max(spread.mean, low), high))][column] = _MEAN
        else:
            rows[-1][column] = _NOT_FINITE
    labels = {0: f"{low:.4g}", height - 1: f"{high:.4g}"}
    lines = [
        f"{labels.get(n, ''):>{MARGIN - 2}} │{''.join(row)}".rstrip() for n, row in enumerate(rows)
    ]
    legend = [f"{_MEAN} mean", f"{_RANGE} range over ranks and steps"]
    if any(not math.isfinite(spread.mean) for spread in spreads):
        legend.append(f"{_NOT_FINITE} NaN or infinity")
    if is_log:
        legend.append("log scale")
    axis = f"{'step':>{MARGIN - 2}}  {first}".ljust(MARGIN + columns - len(str(last))) + str(last)
    return [*reversed(lines), axis, " " * MARGIN + "   ".join(legend)]


def print_chart(title: str, spreads: list[Spread]) -> None:
    terminal.say(title, bold=True)
    for line in chart(spreads, terminal.width()):
        click.echo(line)
    click.echo()
