"""Shows where the time and the memory went."""

import collections

from distlog.analysis.layout import traffic
from distlog.analysis.layout.throughput import throughput
from distlog.analysis.record import Record
from distlog.analysis.timing import checkpoints, lost_time, split, step_phases, stretches, wording
from distlog.analysis.timing.goodput import goodput
from distlog.analysis.timing.split import SHOWN_PARTS, RankTime, Split
from distlog.analysis.timing.wording import span
from distlog.analysis.training.steps import phases_text
from distlog.analysis.wording import number, size
from distlog.events.ranks import format_ranks
from distlog.report import charts, memory
from distlog.report.blocks import Chart, Row, Section, View, cut, facts, figure

_PERIODS, _MOST_PHASES = 60, 5
_COMMAND = "distlog perf --all"
_CAUSE_COLUMNS = ["Cause", "Share", "Step without it", "Waited for"]
_AXIS_COLUMNS = ["Axis", "Size", "Waited", "Share", "Bytes"]
_RANK_COLUMNS = ["Rank", "Steps", "Median", "95th percentile", "Slowest", "Samples a second"]
# In every chart in this order, which gives each part one colour.
DRAWN_PARTS = (*SHOWN_PARTS[1:], SHOWN_PARTS[0])


def section(record: Record) -> Section:
    found, made = split.of_last_attempt(record), Section("time", "Time and memory")
    if not found.ranks:  # the ranks may have been killed before they recorded their time
        made.blocks += filter(None, [memory.chart(record, found.attempt)])
        return made
    pace, kept = wording.pace(found), goodput(record)
    leads = [f"A step takes {pace}."] if pace else []
    if len(record.manifest.attempts) > 1:
        leads.insert(0, f"These figures are of the last attempt, number {found.attempt}.")
    made.lead = " ".join(leads)
    if lost := record.derived(lost_time.of_last_attempt):
        causes = map(_cause_row, lost.causes)
        made.add_grid(wording.lost_title(lost), _CAUSE_COLUMNS, causes, command=_COMMAND)
    is_divided = stretches.is_divided(record)
    origin = record.derived(checkpoints.origins).get(found.attempt)
    costs, rates = traffic.costs(record, found.attempt), throughput(record, found.attempt)
    told = [(name[0].upper() + name[1:], text) for name, text in wording.rates(rates)]
    told += [("Pipeline", wording.bubble(costs)), ("Resumed from", origin.text if origin else "")]
    told.append(("Kept", wording.kept(kept) if is_divided and kept and kept.has_losses else ""))
    if (known := facts(told)).pairs:
        made.blocks.append(known)
    stepped = [one for one in found.ranks if one.steps]
    views = _split_views(record, found) if is_divided and stepped else []
    if views := views + _phases(step_phases.by_rank(record, found.attempt)):
        made.blocks.append(Chart("The split of time", "", views))
    made.blocks += filter(None, [memory.chart(record, found.attempt)])
    axes = map(_axis_row, costs)
    made.add_grid("Communication in a step, by axis", _AXIS_COLUMNS, axes, command=_COMMAND)
    lines = (
        Row([one.line, one.part, figure(one.ms, span), cut(format_ranks(one.ranks), 60)])
        for one in found.lines
    )
    made.add_grid("Outside the model", ["Line", "Part", "Time", "Ranks"], lines, command=_COMMAND)
    ranks = map(_rank_row, stepped)
    made.add_grid("Each rank's steps", _RANK_COLUMNS, ranks, command=_COMMAND, folded=True)
    columns = ["Path", "What", "Attempt", "Step", "Rank", "Size", "Took"]
    rows = (_row(one) for one in reversed(record.derived(checkpoints.transfers)) if one.is_state)
    made.add_grid("Checkpoints", columns, rows, command=_COMMAND, folded=True)
    return made


def _cause_row(cause: lost_time.Cause) -> Row:
    name, share, without, ranks = wording.lost_row(cause)
    return Row([name, (share, cause.share_of_step), (without, cause.step_without_ms), ranks])


def _axis_row(cost: traffic.AxisCost) -> Row:
    name, *texts = wording.axis_row(cost)
    values = (cost.size, cost.waited_ms_per_step, cost.share_of_step, cost.bytes_per_step)
    return Row([name, *zip(texts, values, strict=True)])


def _rank_row(one: RankTime) -> Row:
    times = (figure(ms, span) for ms in (one.median_step_ms, one.p95_step_ms, one.max_step_ms))
    rate = figure(one.samples_per_second, number)
    return Row([figure(one.rank, str), figure(one.steps), *times, rate])


def _row(one: checkpoints.Transfer) -> Row:
    took = figure(one.duration_ms, span) if one.is_complete else one.error or "unfinished"
    numbers = map(figure, (one.attempt, one.step, one.rank))
    cells = [one.path, one.op, *numbers, figure(one.size_bytes, size), took]
    return Row(cells, marked=not one.is_complete)


def _split_views(record: Record, found: Split) -> list[View]:
    ranks, views = [one.rank for one in found.ranks], []
    if len(periods := split.periods(record, found.attempt, _PERIODS)) > 1:
        parts = {name: [p.step_ms[name] or None for p in periods] for name in DRAWN_PARTS[:-1]}
        # The last period may be shorter, and bars that stand unevenly would all be as thin as it.
        half = (periods[0].last_step - periods[0].first_step) // 2
        middles = [period.first_step + half for period in periods]
        views.append(charts.stacked("Over the steps", middles, parts, "step", "ms a step"))
    spent = {name: [one.spent_ms[name] or None for one in found.ranks] for name in DRAWN_PARTS}
    views.append(charts.by_rank("Each rank", ranks, spent, "s", scale=1000, stacked=True))
    for view in views:
        view.caption = f"Of the wall time: {wording.shares(found.spent_ms)}. {found.clock_text}"
    return views


def _phases(by_rank: dict[int, split.Spent]) -> list[View]:
    """Draws forward, backward and a pipeline's phases, which the split does not tell apart."""
    spent = collections.defaultdict[str, float](float)
    for of_rank in by_rank.values():
        for name, ms in of_rank.items():
            spent[name] += ms
    names = sorted(spent.keys() - {"other"}, key=lambda name: (-spent[name], name))[:_MOST_PHASES]
    if not names:
        return []
    phases = {name: [of_rank.get(name, 0) for of_rank in by_rank.values()] for name in names}
    rest = [sum(ms for n, ms in by_rank[rank].items() if n not in names) for rank in by_rank]
    phases |= {"other": rest} if any(rest) else {}
    view = charts.by_rank("By phase", list(by_rank), phases, "ms a step", stacked=True)
    view.caption = (
        "These are host times, including waits. A pipeline's phases are of sampled steps, and need"
        f" not add up to the mean. {phases_text(names)}"
    )
    return [view]
