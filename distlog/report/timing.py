"""Where the time and the memory went."""

from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints, memory, split, stretches, wording
from distlog.analysis.timing.goodput import goodput
from distlog.analysis.timing.memory import RankMemory
from distlog.analysis.timing.split import SHOWN_PARTS, Split
from distlog.analysis.timing.wording import span
from distlog.analysis.wording import byte_unit, size
from distlog.events.ranks import format_ranks
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, View, cut, facts, figure

_PERIODS, _MOST_POINTS, _DRAWN_RANKS = 60, 300, 4
_COMMAND = "distlog perf --all"
# Start-up is the seventh part. It comes last, so that the others have one colour in all charts.
_DRAWN_PARTS = (*SHOWN_PARTS[1:], SHOWN_PARTS[0])


def section(record: Record) -> Section:
    found, made = split.of_last_attempt(record), Section("time", "Time and memory")
    if not (found.ranks and stretches.is_divided(record)):
        return made
    pace, kept = wording.pace(found), goodput(record)
    made.lead = f"A step takes {pace}." if pace else ""
    origin = record.derived(checkpoints.origins).get(found.attempt)
    told = [("Resumed from", origin.text if origin else "")]
    told.append(("Kept", wording.kept(kept) if kept and kept.has_losses else ""))
    if (known := facts(told)).pairs:
        made.blocks.append(known)
    made.blocks += filter(None, [_time(record, found), _memory(record, found.attempt)])
    lines = (
        Row([one.line, one.part, figure(one.ms, span), cut(format_ranks(one.ranks), 60)])
        for one in found.lines
    )
    made.add_grid("Outside the model", ["Line", "Part", "Time", "Ranks"], lines, command=_COMMAND)
    columns = ["Path", "What", "Attempt", "Step", "Rank", "Size", "Took"]
    rows = (_row(one) for one in reversed(record.derived(checkpoints.transfers)) if one.is_state)
    made.add_grid("Checkpoints", columns, rows, command=_COMMAND, folded=True)
    return made


def _row(one: checkpoints.Transfer) -> Row:
    took = figure(one.duration_ms, span) if one.is_complete else one.error or "unfinished"
    numbers = map(figure, (one.attempt, one.step, one.rank))
    cells = [one.path, one.op, *numbers, figure(one.size_bytes, size), took]
    return Row(cells, marked=not one.is_complete)


def _time(record: Record, found: Split) -> Chart:
    ranks, views = [one.rank for one in found.ranks], []
    if len(periods := split.periods(record, found.attempt, _PERIODS)) > 1:
        parts = {name: [p.step_ms[name] or None for p in periods] for name in _DRAWN_PARTS[:-1]}
        middles = [(period.first_step + period.last_step) // 2 for period in periods]
        views.append(charts.stacked("Over the steps", middles, parts, "step", "ms a step"))
    spent = {name: [one.spent_ms[name] or None for one in found.ranks] for name in _DRAWN_PARTS}
    views.append(charts.by_rank("Each rank", ranks, spent, "s", scale=1000, stacked=True))
    caption = f"Of the wall time: {wording.shares(found.spent_ms)}. {found.clock_text}"
    return Chart("The split of time", caption, views)


def _memory(record: Record, attempt: int) -> Chart | None:
    series, peaks = memory.of_attempt(record, attempt), memory.peaks(record, attempt)
    views = [_memory_view(name, series, peak) for name, (peak, _) in memory.highest(peaks).items()]
    views = [view for view in views if any(len(trace["x"]) > 1 for trace in view.data)]
    caption = f"Peaks: {wording.peak_memory(peaks)}."
    if len(series) > _DRAWN_RANKS:
        caption += f" The {_DRAWN_RANKS} highest ranks are drawn."
    return Chart("Memory over the steps", caption, views) if views else None


def _memory_view(name: str, series: list[RankMemory], peak: int) -> View:
    field, (unit, scale) = memory.SIZES[name], byte_unit(peak)
    sizes = {
        one.rank: [
            (p.step, (getattr(p, field) or 0) / scale) for p in one.points if p.step is not None
        ]
        for one in series
    }
    highest = sorted(sizes, key=lambda rank: -max((value for _, value in sizes[rank]), default=0))
    drawn: dict[str, charts.Points] = {
        f"rank {rank}": list(charts.thinned(sizes[rank], _MOST_POINTS))
        for rank in sorted(highest[:_DRAWN_RANKS])
    }
    return charts.over_steps(name[0].upper() + name[1:], drawn, unit)
