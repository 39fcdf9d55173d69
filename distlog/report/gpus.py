"""Shows each GPU's utilisation, temperature, power and clock."""

from distlog.analysis.hardware import figures
from distlog.analysis.hardware.figures import GpuFigures
from distlog.analysis.record import Record
from distlog.analysis.wording import size
from distlog.report import charts
from distlog.report.blocks import Chart, Row, Section, View, figure

_MOST_POINTS, _DRAWN_GPUS = 300, 4
_COLUMNS = [
    "Rank",
    "Host",
    "GPU",
    "Utilisation",
    "Hottest",
    "Power",
    "Clock",
    "Memory",
    "Throttled",
]


def section(record: Record) -> Section:
    attempt, made = record.manifest.attempts[-1], Section("gpus", "GPUs")
    if not (gpus := figures.standing_out(figures.of_attempt(record, attempt.number))):
        return made
    made.lead = f"The GPUs were {figures.overview(gpus)}."
    drawn = sorted(gpus[:_DRAWN_GPUS], key=lambda gpu: gpu.rank)
    views = [_view(record, attempt.number, name, drawn) for name in figures.FIGURES]
    if views := [view for view in views if any(len(line.x) > 1 for line in view.lines)]:
        caption = "A GPU that waits in a collective counts as utilised, and draws little power."
        if len(gpus) > _DRAWN_GPUS:
            caption += f" The {_DRAWN_GPUS} slowest or hottest GPUs are drawn."
        made.blocks.append(Chart("GPUs over the steps", caption, views))
    hosts = {rank: host for host, ranks in attempt.hosts.items() for rank in ranks}
    rows = (_row(gpu, hosts.get(gpu.rank, "")) for gpu in gpus)
    made.add_grid("Each GPU", _COLUMNS, rows, command="distlog perf --all")
    return made


def _view(record: Record, attempt: int, name: str, gpus: list[GpuFigures]) -> View:
    column, unit = figures.FIGURES[name]
    series: dict[str, charts.Points] = {}
    for gpu in gpus:
        points = figures.over_steps(record, attempt, gpu, column, _MOST_POINTS)
        series[f"rank {gpu.rank}, GPU {gpu.gpu}"] = list(points)
    return charts.over_steps(name.capitalize(), series, unit)


def _row(gpu: GpuFigures, host: str) -> Row:
    numbers = [
        (figures.text(gpu, name), getattr(gpu, column))
        for name, (column, _) in figures.FIGURES.items()
    ]
    names = [figure(gpu.rank, str), host, figure(gpu.gpu, str)]
    return Row([*names, *numbers, figure(gpu.used_bytes, size), figures.reasons_text(gpu)])
