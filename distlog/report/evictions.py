"""What ITEP and ZCH evicted, pass by pass."""

import itertools
from collections.abc import Callable

from distlog.analysis.record import Record
from distlog.analysis.training.evictions import Pass, TableEvictions, evictions
from distlog.analysis.wording import count, size
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, View, figure, percent

_MOST_PASSES = 500
_COLUMNS = ["Table", "Method", "Rows", "Ids", "Passes", "Evicted", "In use", "No own row", "Saved"]


def section(record: Record) -> Section:
    tables = record.derived(evictions)
    evicted = count(sum(table.evicted_rows for table in tables), "row")
    made = Section(
        "evictions", "Evictions", f"{evicted} evicted from {count(len(tables), 'table')}."
    )
    pruned = [table for table in tables if table.passes]
    if drawn := pruned[: len(charts.COLOURS)]:
        made.blocks += _charts(drawn)
    if len(drawn) < len(pruned):
        made.left_out.append(
            f"The eviction charts show the {len(drawn)} tables of {len(pruned):,} that evicted"
            " most. `distlog evictions --table NAME` shows any."
        )
    if any(len(table.passes) > _MOST_PASSES for table in drawn):
        made.left_out.append(
            f"The eviction charts show {_MOST_PASSES} evenly spaced passes of a table."
            " `distlog evictions --all` lists each."
        )
    made.add_grid("Pruned tables", _COLUMNS, map(_row, tables), command="distlog evictions --all")
    return made


def _row(table: TableEvictions) -> Row:
    counts = (table.rows, table.logical_rows, len(table.passes), table.evicted_rows)
    shares = (figure(share, percent) for share in (table.occupancy, table.unmapped_share))
    saved = figure(table.saved_bytes, size)
    return Row([table.name, table.method, *map(figure, counts), *shares, saved])


def _charts(tables: list[TableEvictions]) -> list[Chart]:
    def view(name: str, unit: str, read: Callable[[Pass], float | None]) -> View:
        return charts.over_steps(name, {t.name: _points(t, read) for t in tables}, unit)

    evicted = [
        view("Rows", "rows", lambda item: item.evicted_rows),
        view("Share", charts.SHARE, lambda item: item.evicted_share),
    ]
    use = [
        view("No own row", charts.SHARE, lambda item: item.unmapped_share),
        view("In use", charts.SHARE, lambda item: item.occupancy),
    ]
    use = [one for one in use if any(y is not None for line in one.data for y in line["y"])]
    meaning = "The share of ids that went to a shared or overflow row, and of rows that hold an id."
    made = [Chart("Evicted by each pass", "The share is of the table's physical rows.", evicted)]
    if use:
        made.append(Chart("After each pass", meaning, use))
    return made


def _points(table: TableEvictions, read: Callable[[Pass], float | None]) -> charts.Points:
    """A restart counts its steps afresh, so the line breaks there."""
    points: charts.Points = []
    for _, passes in itertools.groupby(
        charts.thinned(table.passes, _MOST_PASSES), lambda item: item.attempt
    ):
        if points:
            points.append((None, None))
        points += [(item.step or 0, read(item)) for item in passes]
    return points
