"""Shows what changed since another run."""

from typing import Any

from distlog.analysis.plans import current_plan
from distlog.analysis.plans.diff import (
    ALLOCATED,
    ESTIMATED_SIZE,
    ESTIMATED_TIME,
    LOOKUPS,
    Diff,
    diff,
)
from distlog.analysis.record import Record
from distlog.analysis.summary import summarise
from distlog.analysis.timing import wording
from distlog.analysis.timing.comparing import Comparison, compare
from distlog.analysis.wording import byte_unit, count, listing
from distlog.events.ranks import format_ranks
from distlog.report import charts, overview
from distlog.report.blocks import Chart, Note, Row, Section, cut, facts, grid
from distlog.report.timing import DRAWN_PARTS

_COMMAND = "distlog diff --all"
_SIDES = ["Before", "This run"]
_MEASURES = {
    "Allocated": ALLOCATED,
    "Estimated size": ESTIMATED_SIZE,
    "Lookups": LOOKUPS,
    "Estimated time": ESTIMATED_TIME,
}


def section(before: Record, after: Record) -> Section:
    made = Section("changes", "Changes", f"Against {before.manifest.id}")
    old, new = current_plan(before), current_plan(after)
    _add_comparison(made, compare(before, after))
    if not (old or new):
        made.lead += "."
    elif not (old and new):
        made.lead += f": {'this' if old else 'that'} run has no sharding plan to compare."
    else:
        found = diff(old, new, (before.manifest.versions, after.manifest.versions))
        made.lead += f": {count(len(found.inputs), 'input')} changed"
        rows = (Row([c.name, *(cut(text, 300) for text in c.texts())]) for c in found.inputs)
        made.add_grid("Inputs that changed", ["Input", *_SIDES], rows, command=_COMMAND)
        if old.plan.error or new.plan.error:
            made.lead += f", and no plan was found in {'this' if new.plan.error else 'that'} run."
        else:
            made.lead += f", and {count(len(found.tables), 'table')} moved."
            if found.gain:
                made.blocks.append(facts([("given", found.gain.file), *found.gain.facts()]))
            _add_moves(made, found)
            made.blocks += filter(None, [_effect(found)])
    a, b = (_figures(record) for record in (before, after))
    pairs = [Row([name, a[name] or "-", b[name] or "-"]) for name in a if a[name] or b[name]]
    made.blocks.append(grid("The two runs", ["", *_SIDES], pairs, folded=bool(made.blocks)))
    return made


def _add_comparison(made: Section, found: Comparison) -> None:
    if found.speed:
        made.blocks.append(Note(found.speed.sentence("this run")))
    rows = (Row([c.name, *(cut(text, 300) for text in c.texts())]) for c in found.setup)
    made.add_grid("Settings that changed", ["Setting", *_SIDES], rows, command=_COMMAND)
    memory = [figure for figure in found.memory_bytes if "CUDA" not in figure.name]
    peak = max((max(f.before or 0, f.after or 0) for f in memory), default=0)
    views = []
    for name, figures, order, (unit, scale) in (
        ("A step", found.step_ms, DRAWN_PARTS, ("ms", 1)),
        ("Wall time", found.spent_ms, DRAWN_PARTS, ("s", 1000)),
        ("Peak host memory", memory, (), byte_unit(peak)),
    ):
        parts: dict[str, charts.Values] = dict.fromkeys(order, ())
        parts |= {f.name: [(f.before or 0) / scale, (f.after or 0) / scale] for f in figures}
        if any(f.before for f in figures) and any(f.after for f in figures):
            views.append(charts.stacked(name, _SIDES, parts, "", unit))
    if views and any(figure.after for figure in found.step_ms):
        made.blocks.append(Chart("Time and memory", "", views))
    figures_rows = (Row(row) for rows in wording.compared(found).values() for row in rows)
    columns = ["Figure", *_SIDES, "Change"]
    made.add_grid("Speed, memory and metrics", columns, figures_rows, command=_COMMAND)


def _figures(record: Record) -> dict[str, str]:
    summary = summarise(record)
    return {"Status": summary.status} | overview.headline_figures(record, summary)


def _add_moves(made: Section, found: Diff) -> None:
    def place(side: dict[str, Any]) -> str:
        if not side:
            return "(none)"
        ranks = cut(format_ranks(side["ranks"]), 200)
        return f"{side['sharding_type']}, {side['compute_kernel']}, on {ranks}"

    if rekeyed := [move.name for move in found.tables if move.changes_optimizer_keys]:
        text = (
            f"{listing(rekeyed)} moved to or from data_parallel. Such a move renames the"
            " optimizer's state, which will not load from the other run's checkpoint as it is."
        )
        made.blocks.append(Note(text, warning=True))
    rows = (
        Row([move.name, place(move.before), place(move.after)], marked=move.changes_optimizer_keys)
        for move in found.tables
    )
    made.add_grid("Tables that moved", ["Table", *_SIDES], rows, command=_COMMAND)


def _effect(found: Diff) -> Chart | None:
    ranks, views = [change.rank for change in found.ranks], []
    for title, field in _MEASURES.items():
        series = {
            "before": [change.before.get(field) for change in found.ranks],
            "this run": [change.after.get(field) for change in found.ranks],
        }
        if all(map(any, series.values())):
            peak = max(value or 0 for values in series.values() for value in values)
            units = {LOOKUPS: ("ids a step", 1), ESTIMATED_TIME: ("ms", 1)}
            unit, scale = units.get(field) or byte_unit(peak)
            views.append(charts.by_rank(title, ranks, series, unit, scale=scale))
    return Chart("Effect on each rank", "", views) if views else None
