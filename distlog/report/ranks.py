"""Shows what the plan puts on each rank: memory and lookups."""

from distlog.analysis.plans import Plan
from distlog.analysis.plans.shapes import RankTotal, imbalance
from distlog.analysis.wording import byte_unit, number, size
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, figure, percent

_VISIBLE_SHARE = 0.1  # of the capacity; smaller bars are unreadable beside it
_COLUMNS = ["Rank", "Shards", "Est. size", "Allocated", "Capacity", "Est. ms", "Lookups"]


def section(plan: Plan) -> Section:
    totals, made = [] if plan.error else plan.ranks, Section("ranks", "Ranks")
    made.blocks += filter(None, [_memory(totals, plan.device != "cpu"), _lookups(totals)])
    rows = map(_row, totals)
    made.add_grid("Each rank", _COLUMNS, rows, command="distlog plan --all", folded=True)
    return made


def _row(total: RankTotal) -> Row:
    sizes = (total.estimated_device_bytes, total.allocated_device_bytes, total.capacity_bytes)
    return Row(
        [
            figure(total.rank, str),
            figure(total.shards),
            *(figure(amount, size) for amount in sizes),
            figure(total.estimated_ms, number),
            figure(total.lookups, number),
        ]
    )


def _memory(totals: list[RankTotal], on_gpu: bool) -> Chart | None:
    series = {
        "estimated": [total.estimated_device_bytes for total in totals],
        "allocated": [total.allocated_device_bytes for total in totals],
    }
    is_measured = any(series["allocated"])
    used = [amount or 0 for amount in series["allocated" if is_measured else "estimated"]]
    if not any(used):
        return None
    ranks, peak = [total.rank for total in totals], max(used)
    fullest = totals[used.index(peak)]
    limits = {
        "capacity, as planned": [total.capacity_bytes for total in totals],
        "device memory" if on_gpu else "host memory": [
            total.device_memory_bytes for total in totals
        ],
    }
    unit, scale = byte_unit(peak)
    views = [charts.by_rank("Tables", ranks, series, unit, scale=scale)]
    holds = "holds" if is_measured else "is estimated to hold"
    where = " in HBM" if on_gpu else ""
    caption = f"Rank {fullest.rank} {holds} most: {size(peak)} of tables{where}"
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
    ranks = [total.rank for total in totals]
    measured, estimated = (
        [total.lookups for total in totals],
        [total.estimated_ms for total in totals],
    )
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
