"""Shows what ITEP and ZCH evicted, pass by pass."""

from collections.abc import Callable

from distlog.analysis.record import Record
from distlog.analysis.training import remapping
from distlog.analysis.training.evictions import EvictionPass, TableEvictions, evictions
from distlog.analysis.wording import count, size
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, View, facts, figure, percent

_MOST_TABLES, _MOST_PASSES = 6, 500
_COLUMNS = ["Table", "Method", "Rows", "Ids", "Passes", "Evicted", "In use", "No own row", "Saved"]
_PASS_COLUMNS = ["Table", "Attempt", "Step", "Iteration", "Evicted", "Of rows", "In use"]
_PASS_COLUMNS += ["No own row", "Reset"]
_COMMAND = "distlog evictions --all"


def section(record: Record) -> Section:
    tables = record.derived(evictions)
    evicted = count(sum(table.evicted_rows for table in tables), "row")
    made = Section(
        "evictions", "Evictions", f"{evicted} evicted from {count(len(tables), 'table')}."
    )
    pruned = [table for table in tables if table.passes]
    if drawn := pruned[:_MOST_TABLES]:
        made.blocks += _charts(drawn)
    if len(drawn) < len(pruned):
        made.left_out.append(
            f"The eviction charts show the {len(drawn)} tables of {len(pruned):,} that evicted"
            " most. `distlog evictions --table NAME` shows any."
        )
    if any(len(table.passes) > _MOST_PASSES for table in drawn):
        made.left_out.append(
            f"The eviction charts show {_MOST_PASSES} passes of a table. From each run of passes,"
            f" they keep the one that evicted most. `{_COMMAND}` lists each."
        )
    made.add_grid("Pruned tables", _COLUMNS, map(_row, tables), command=_COMMAND)
    if settings := remapping.described(record):
        made.blocks.append(facts(settings))
    restarted = len(record.manifest.attempts) > 1
    passes = (_pass_row(t.name, item, restarted) for t in pruned for item in t.passes)
    made.add_grid("Each pass", _PASS_COLUMNS, passes, command=_COMMAND)
    return made


def _row(table: TableEvictions) -> Row:
    counts = (table.rows, table.logical_rows, len(table.passes), table.evicted_rows)
    shares = (figure(share, percent) for share in (table.occupancy, table.unmapped_share))
    saved = figure(table.saved_bytes, size)
    return Row([table.name, table.method, *map(figure, counts), *shares, saved])


def _pass_row(table: str, item: EvictionPass, restarted: bool) -> Row:
    counts = (item.attempt if restarted else None, item.step, item.iteration, item.evicted_rows)
    shares = (item.evicted_share, item.occupancy, item.unmapped_share)
    reset = {True: "yes", False: "no", None: ""}[item.resets_rows]
    return Row([table, *map(figure, counts), *(figure(share, percent) for share in shares), reset])


def _charts(tables: list[TableEvictions]) -> list[Chart]:
    # A module can prune where no step is counted, but it always counts its own iterations.
    has_steps = all(item.step is not None for table in tables for item in table.passes)
    along = "step" if has_steps else "iteration"

    def view(name: str, unit: str, read: Callable[[EvictionPass], float | None]) -> View:
        series = {table.name: _points(table, along, read) for table in tables}
        return charts.over_steps(name, series, unit, along)

    evicted = [
        view("Rows", "rows", lambda item: item.evicted_rows),
        view("Share", charts.SHARE, lambda item: item.evicted_share),
    ]
    evicted[0].layout["yaxis"]["hoverformat"] = ",d"
    use = [
        view("No own row", charts.SHARE, lambda item: item.unmapped_share),
        view("In use", charts.SHARE, lambda item: item.occupancy),
    ]
    use = [one for one in use if any(y is not None for line in one.lines for y in line.y)]
    meaning = "The share of ids that went to a shared or overflow row, and of rows that hold an id."
    made = [Chart("Evicted by each pass", "The share is of the table's physical rows.", evicted)]
    if use:
        made.append(Chart("After each pass", meaning, use))
    return made


def _points(
    table: TableEvictions, along: str, read: Callable[[EvictionPass], float | None]
) -> charts.Points:
    """The line breaks where a restart or a loaded checkpoint counts afresh."""
    points: charts.Points = []
    before = table.passes[0]
    for item in charts.thinned(table.passes, _MOST_PASSES, lambda item: item.evicted_rows):
        if item.attempt != before.attempt or getattr(item, along) < getattr(before, along):
            points.append((None, None))
        points.append((getattr(item, along), read(item)))
        before = item
    return points
