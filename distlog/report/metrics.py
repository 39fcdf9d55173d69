"""Draws the loss and other metrics over the steps: their mean, their range and single ranks."""

import bisect
import collections
import math
from typing import NamedTuple

from distlog.analysis.findings import diagnose
from distlog.analysis.findings.finding import NOTE
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints
from distlog.analysis.training import rank_curves
from distlog.analysis.training.metrics import (
    Metric,
    Spread,
    across_ranks,
    all_metrics,
    wants_log_scale,
)
from distlog.analysis.training.steps import last_step
from distlog.analysis.wording import agreeing, count
from distlog.events.metrics import LOSS, UNTIL_CHANGED
from distlog.merge.lines import printable
from distlog.report import charts
from distlog.report.blocks import Chart, ChartLine, Mark, Section, View, fit
from distlog.report.chosen_ranks import at_fault

_MOST_FINDINGS, _MOST_MARKS = 5, 10
_DETAILED_ATTEMPTS = 4  # more attempts share the points of so many
_DRAWN_RANKS = len(charts.COLOURS)
_METRICS_WITH_RANKS = 24  # in one chart; the menu's later ones have only their mean and range
_RANK_VALUES = 64_000  # in one chart, at about 8 bytes each
_VIEWS_BYTES = 1_400_000  # in one chart
_ByRank = dict[int, list[tuple[int, float]]]


class _Curve(NamedTuple):
    """One attempt's values of a metric."""

    metric: Metric
    spreads: list[Spread]


class _Ranks(NamedTuple):
    """The single ranks that the page has of a metric."""

    by_attempt: dict[int, _ByRank]
    standing_out: list[int]


def section(record: Record, against: Record | None = None) -> Section:
    sources = {metric.name: metric.source for metric in record.derived(all_metrics)}
    made = Section("metrics", "Metrics", f"{count(len(sources), 'metric')} over the steps.")
    if not sources:
        return made
    of_loss = LOSS in sources.values()
    attempts = max(len(one.manifest.attempts) for one in (record, against or record))
    for title, where, most in (
        ("Loss", f"source = '{LOSS}'", 1000),  # a series keeps each of its first 1,000 steps
        ("Other metrics" if of_loss else "Metrics", f"source != '{LOSS}'", 400),
    ):
        points = max(min(most, most * _DETAILED_ATTEMPTS // attempts), 1)
        curves = _curves(record, where, points)
        others = _curves(against, where, points) if against else {}
        ranks = _single_ranks(record, curves, points)
        views = (
            _view(record, of_name, ranks.get(name), others.get(name, []))
            for name, of_name in curves.items()
        )
        if kept := fit(views, _VIEWS_BYTES):
            made.blocks.append(Chart(title, "", kept, menu=len(kept) > 1, smooths=True))
        if len(kept) < len(curves):
            made.left_out.append(
                f"{len(kept):,} of {len(curves):,} metrics are drawn. `distlog metrics` has them"
                " all."
            )
    return made


def _curves(record: Record, where: str, points: int) -> dict[str, list[_Curve]]:
    spreads, curves = across_ranks(record, points, where), collections.defaultdict(list)
    for metric in record.derived(all_metrics):
        if drawn := spreads.get((metric.name, metric.attempt)):
            end = last_step(record, metric.attempt) or 0
            if metric.source in UNTIL_CHANGED and end > drawn[-1].step:
                drawn.append(drawn[-1]._replace(step=end, first_step=end, last_step=end))
            curves[metric.name].append(_Curve(metric, drawn))
    return curves


def _ranks_of(curves: list[_Curve]) -> list[int]:
    return sorted(set().union(*(curve.metric.ranks for curve in curves)))


def _single_ranks(
    record: Record, curves: dict[str, list[_Curve]], points: int
) -> dict[str, _Ranks]:
    """Reads the ranks that stand out or are at fault, and then the lowest that have room."""
    names = [name for name in curves if any(curve.metric.ranks[1:] for curve in curves[name])]
    if not (names := names[:_METRICS_WITH_RANKS]):
        return {}
    ranks = {name: _ranks_of(curves[name]) for name in names}
    standing = collections.defaultdict[str, list[int]](list)
    if crowded := [name for name in names if len(ranks[name]) > _DRAWN_RANKS]:
        found = rank_curves.standing_out(record, crowded, points, _DRAWN_RANKS)
        for (name, _), odd in sorted(found.items(), reverse=True):  # the last attempt's first
            standing[name] = list(dict.fromkeys([*standing[name], *odd]))[:_DRAWN_RANKS]
    for name in names:
        room = _RANK_VALUES // len(names) // sum(len(curve.spreads) for curve in curves[name])
        if name in crowded:
            wanted = dict.fromkeys([*standing[name], *at_fault(record), *ranks[name]])
            ranks[name] = list(wanted)[: max(room, _DRAWN_RANKS)]
    values = rank_curves.of_ranks(record, ranks, points)
    differing = {}
    for name in names:
        by_attempt = {c.metric.attempt: values[name, c.metric.attempt] for c in curves[name]}
        distinct = max(len(set(map(tuple, by_rank.values()))) for by_rank in by_attempt.values())
        if distinct > 1 or standing[name]:  # else the mean says it all, as of a learning rate
            differing[name] = _Ranks(by_attempt, standing[name])
    return differing


def _view(record: Record, curves: list[_Curve], ranks: _Ranks | None, other: list[_Curve]) -> View:
    metric, all_ranks = curves[0].metric, _ranks_of(curves)
    view = charts.over_steps(metric.name, {}, charts.label(metric.name))
    captions = []
    if ranks:
        is_few = len(all_ranks) <= _DRAWN_RANKS
        view.shown_ranks = all_ranks if is_few else sorted(ranks.standing_out)
        if ranks.standing_out:
            captions.append(agreeing(view.shown_ranks, "stands", "stand").capitalize() + " out.")
        elif not is_few:
            captions.append("No rank stands out.")
    name = "mean" if ranks else printable(metric.name)
    for curve in curves:
        colour = "--ink" if view.shown_ranks else charts.COLOURS[0]
        line = _line(curve, name, colour if curve is curves[-1] else "--soft", len(curves) > 1)
        line.low = charts.rounded([spread.min for spread in curve.spreads])
        line.high = charts.rounded([spread.max for spread in curve.spreads])
        if all(spread.min == spread.max for spread in curve.spreads):
            line.low = line.high = ()
        if ranks:
            by_rank = ranks.by_attempt[curve.metric.attempt].items()
            line.ranks = {rank: _aligned(values, curve) for rank, values in by_rank}
        view.lines.append(line)
    if any(line.low for line in view.lines):
        captions.append("The band is the range over all ranks, and over the steps of a point.")
    for curve in other:
        view.lines.append(_line(curve, "other run", "--soft", len(other) > 1))
        view.lines[-1].dashed = True
    view.caption, view.marks = " ".join(captions), _marks(record, curves)
    finite = [s for curve in curves for s in curve.spreads if math.isfinite(s.min)]
    if finite and wants_log_scale(min(s.min for s in finite), max(s.max for s in finite)):
        view.layout["yaxis"]["type"] = "log"
    if metric.source not in UNTIL_CHANGED:
        view.layout["yaxis"]["rangemode"] = "normal"
    return view


def _line(curve: _Curve, name: str, colour: str, names_attempt: bool) -> ChartLine:
    spreads = curve.spreads
    line = ChartLine(
        f"{name}, attempt {curve.metric.attempt}" if names_attempt else name,
        colour,
        [spread.step for spread in spreads],
        charts.with_words([spread.mean for spread in spreads]),
        holds=curve.metric.source in UNTIL_CHANGED,
    )
    if any(spread.first_step < spread.last_step for spread in spreads):
        line.spans = [(spread.first_step, spread.last_step) for spread in spreads]
    return line


def _aligned(values: list[tuple[int, float]], curve: _Curve) -> list[float | str | None]:
    """Gives a rank's value at each point of the mean's line, or None where it has none."""
    ends = [spread.last_step for spread in curve.spreads]
    aligned: list[float | None] = [None] * len(ends)
    for step, value in values:
        aligned[bisect.bisect_left(ends, step)] = value
    if curve.metric.source in UNTIL_CHANGED:
        for place in range(1, len(aligned)):
            if aligned[place] is None:
                aligned[place] = aligned[place - 1]
    return charts.with_words(aligned)


def _marks(record: Record, curves: list[_Curve]) -> list[Mark]:
    """Keeps one mark at a step: a finding's before the others."""
    label = "{0.code}, attempt {0.attempt}" if len(record.manifest.attempts) > 1 else "{0.code}"
    found = (finding for finding in diagnose(record) if finding.severity != NOTE)
    marks = [Mark(f.step, label.format(f), "--error") for f in found if f.step is not None]
    del marks[_MOST_FINDINGS:]
    bad = (s.step for curve in curves for s in curve.spreads if not math.isfinite(s.mean))
    if (first_bad := next(bad, None)) is not None:
        marks.append(Mark(first_bad, "not finite", "--error"))
    for metric, _ in curves:
        words = [f"restart {metric.attempt}"] if metric.attempt else []
        if metric.attempt in record.derived(checkpoints.origins):
            words.append("resumed")
        if words:
            marks.append(Mark(metric.first_step, ", ".join(words), "--soft"))
    by_step: dict[int, Mark] = {}
    for mark in marks:
        by_step.setdefault(mark.step, mark)
    return list(by_step.values())[:_MOST_MARKS]
