"""Each rank's memory, lookups and step time."""

import collections

from distlog.analysis.plans import Plan
from distlog.analysis.plans.shapes import RankTotal, imbalance
from distlog.analysis.record import Record
from distlog.analysis.training.steps import StepTimes, phases_text, step_times
from distlog.analysis.wording import byte_unit, number, size
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, figure, percent

_VISIBLE_SHARE = 0.1  # of the capacity; smaller bars are unreadable beside it
_MOST_PHASES = 5
_COLUMNS = ["Rank", "Shards", "Est. size", "Allocated", "Capacity", "Est. ms", "Lookups"]
_COLUMNS += ["Step ms", "Slowest step"]


def section(record: Record, plan: Plan | None) -> Section:
    totals = plan.ranks if plan and not plan.error else []
    times = step_times(record)
    made = Section("ranks", "Ranks")
    on_gpu = bool(plan and plan.device != "cpu")
    made.blocks += filter(None, [_memory(totals, on_gpu), _lookups(totals), _times(times)])
    held, timed = {own.rank: own for own in totals}, {own.rank: own for own in times}
    rows = (_row(rank, held.get(rank), timed.get(rank)) for rank in sorted(held.keys() | timed))
    made.add_grid("Each rank", _COLUMNS, rows, command="distlog plan --all", folded=True)
    return made


def _row(rank: int, held: RankTotal | None, timed: StepTimes | None) -> Row:
    own = held or RankTotal(rank=rank, shards=0)
    return Row(
        [
            figure(rank, str),
            figure(own.shards if held else None),
            figure(own.estimated_device_bytes, size),
            figure(own.allocated_device_bytes, size),
            figure(own.capacity_bytes, size),
            figure(own.estimated_ms, number),
            figure(own.lookups, number),
            figure(timed.mean_ms if timed else None, number),
            figure(timed.max_ms if timed else None, number),
        ]
    )


def _memory(totals: list[RankTotal], on_gpu: bool) -> Chart | None:
    series = {
        "estimated": [own.estimated_device_bytes for own in totals],
        "allocated": [own.allocated_device_bytes for own in totals],
    }
    used = [max(a or 0, b or 0) for a, b in zip(*series.values(), strict=True)]
    if not any(used):
        return None
    ranks, peak = [own.rank for own in totals], max(used)
    fullest = totals[used.index(peak)]
    limits = {
        "capacity, as planned": [own.capacity_bytes for own in totals],
        "device memory" if on_gpu else "host memory": [own.device_memory_bytes for own in totals],
    }
    unit, scale = byte_unit(peak)
    views = [charts.by_rank("Tables", ranks, series, unit, scale=scale)]
    caption = f"Rank {fullest.rank} holds most: {size(peak)} of tables" + (
        " in HBM" if on_gpu else ""
    )
    if capacity := min(
        filter(None, [fullest.capacity_bytes, fullest.device_memory_bytes]), default=0
    ):
        caption += f", {percent(peak / capacity)} of {size(capacity)}"
        unit, scale = byte_unit(capacity)
        whole = charts.by_rank("Against capacity", ranks, series, unit, scale=scale, limits=limits)
        views.insert(0 if peak >= capacity * _VISIBLE_SHARE else 1, whole)
    return Chart("Memory", caption + ".", views)


def _spread(ranks: list[int], values: list[float | None], verb: str, unit: str) -> str:
    known = {rank: value for rank, value in zip(ranks, values, strict=True) if value is not None}
    top = max(known, key=known.__getitem__)
    ratio = f", {imbalance(values) or 1:.2f} times the mean" if len(known) > 1 else ""
    return f"Rank {top} {verb} {number(known[top])} {unit}{ratio}."


def _lookups(totals: list[RankTotal]) -> Chart | None:
    ranks = [own.rank for own in totals]
    measured, estimated = [own.lookups for own in totals], [own.estimated_ms for own in totals]
    planned = (
        charts.by_rank("Estimated time", ranks, {"estimated": estimated}, "ms") if ranks else None
    )
    views = [planned] if planned and any(estimated) else []
    if any(measured):
        views.insert(0, charts.by_rank("Measured", ranks, {"lookups": measured}, "ids a step"))
        return Chart("Lookups", _spread(ranks, measured, "serves", "ids a step"), views)
    if views:
        return Chart("Estimated time", _spread(ranks, estimated, "should take", "ms"), views)
    return None


def _times(times: list[StepTimes]) -> Chart | None:
    if not times:
        return None
    ranks = [own.rank for own in times]
    means: list[float | None] = [own.mean_ms for own in times]
    views = [charts.by_rank("Mean", ranks, {"mean": means}, "ms")]
    spent: dict[str, float] = collections.defaultdict(float)
    for own in times:
        for name, ms in own.phases_ms.items():
            spent[name] += ms
    names = sorted(spent.keys() - {"other"}, key=lambda name: (-spent[name], name))[:_MOST_PHASES]
    if len(names) > 1:
        phases = {name: [own.phases_ms.get(name, 0) for own in times] for name in names}
        rest = [sum(ms for n, ms in own.phases_ms.items() if n not in names) for own in times]
        phases |= {"other": rest} if any(rest) else {}
        views.insert(0, charts.by_rank("By phase", ranks, phases, "ms", stacked=True))
    views.append(charts.by_rank("Slowest", ranks, {"slowest": [t.max_ms for t in times]}, "ms"))
    caption = _spread(ranks, means, "takes", "ms a step")
    caption += " These are host times, waits included."
    if len(names) > 1:
        caption += " A pipeline's phases are of sampled steps, and need not add up to the mean."
        caption += f" {phases_text(names)}".rstrip()
    return Chart("Step time", caption, views)
