"""Draws the memory of the ranks at fault and of the fullest ranks, over the steps."""

from distlog.analysis.failures import endings
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.record import Record
from distlog.analysis.timing import memory, wording
from distlog.analysis.timing.memory import Peaks
from distlog.analysis.wording import byte_unit
from distlog.report import charts
from distlog.report.blocks import Chart, ChartLine, View
from distlog.report.chosen_ranks import at_fault

_MOST_POINTS, _DRAWN_RANKS = 300, len(charts.COLOURS)
_HOST = "host"
_FROM_OUTSIDE = (
    "A diamond marks the last sample of a rank that died. This sample includes mapped files, which"
    " the lines leave out."
)


def chart(record: Record, attempt: int) -> Chart | None:
    peaks = memory.peaks(record, attempt)
    blamed = at_fault(record, attempt)[: _DRAWN_RANKS // 2]
    outcome = endings.of_attempt(record, attempt)
    ended = (outcome.ranks[rank] for rank in blamed if rank in outcome.ranks)
    died = [ending for ending in ended if ending.failed and not ending.finished]
    caption = f"Peaks: {wording.peak_memory(peaks)}." if peaks else ""
    if len(peaks) > _DRAWN_RANKS:
        drawn = "ranks at fault and the highest" if blamed else f"{_DRAWN_RANKS} highest ranks"
        caption += f" The {drawn} are drawn."
    views = []
    for name in dict.fromkeys([_HOST, *memory.highest(peaks)]):
        view = _view(record, attempt, name, _drawn(peaks, name, blamed), died)
        if name == _HOST and any(line.symbol for line in view.lines):
            view.caption = f"{caption} {_FROM_OUTSIDE}".strip()
        if any(len(line.x) > 1 or line.symbol for line in view.lines):
            views.append(view)
    return Chart("Memory over the steps", caption, views) if views else None


def _drawn(peaks: list[Peaks], name: str, blamed: list[int]) -> list[int]:
    highest = sorted(peaks, key=lambda one: -(getattr(one, memory.SIZES[name]) or 0))
    wanted = dict.fromkeys([*blamed, *(one.rank for one in highest[:_DRAWN_RANKS])])
    return sorted(list(wanted)[:_DRAWN_RANKS])


def _last_seen(ending: Ending, name: str) -> int | None:
    """A rank records its memory in batches, so one that is killed takes the last with it."""
    if name == _HOST:
        samples = ending.memory.samples if ending.memory else []
        return samples[-1].rss_bytes if samples else None
    return getattr(ending.snapshot, memory.SIZES[name], None)


def _view(record: Record, attempt: int, name: str, ranks: list[int], died: list[Ending]) -> View:
    sizes: dict[int, list[tuple[int, int]]] = {rank: [] for rank in ranks}
    for rank, points in memory.points(record, attempt, ",".join(map(str, ranks)) or "NULL"):
        stepped = [(p.step, getattr(p, memory.SIZES[name])) for p in points if p.step is not None]
        known = [(step, size) for step, size in stepped if size is not None]
        sizes[rank] = charts.thinned(known, _MOST_POINTS, lambda point: point[1])
    last = {one.rank: (one.step or 0, size) for one in died if (size := _last_seen(one, name))}
    every_point = [*last.values(), *(point for points in sizes.values() for point in points)]
    unit, scale = byte_unit(max((size for _, size in every_point), default=0))
    series: dict[str, charts.Points] = {
        f"rank {rank}": [(step, size / scale) for step, size in points]
        for rank, points in sizes.items()
    }
    view = charts.over_steps(name[0].upper() + name[1:], series, unit)
    for rank, (step, size) in last.items():
        colour, value = charts.COLOURS[ranks.index(rank)], charts.rounded([size], scale)
        view.lines.append(
            ChartLine(f"rank {rank}, last seen", colour, [step], value, symbol="diamond")
        )
    view.lines = [line for line in view.lines if line.x]
    return view
