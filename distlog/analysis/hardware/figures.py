"""Reduces the samples of each rank's GPU: utilisation, temperature, power and clock."""

import statistics
from collections.abc import Iterable

import msgspec

from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.hardware import SLOWED_BY, GpuSamples
from distlog.events.ranks import name_ranks
from distlog.merge.tables import Table

GPUS = Table(
    "gpus",
    (GpuSamples,),
    """SELECT attempt, s[1] AS rank, s[2] AS gpu, e.us AS us, step, s[3] AS utilization_percent,
        s[4] AS celsius, s[5] AS watts, s[6] AS clock_mhz, s[7] AS used_bytes, s[8] AS slowed_by
    FROM (SELECT *, unnest(e.samples) AS s FROM (
        SELECT attempt, step, from_json(data, '{"us": "BIGINT", "samples": [["BIGINT"]]}') AS e
        FROM events
    )) WHERE rank IS NOT NULL AND gpu IS NOT NULL ORDER BY attempt, rank, gpu, us""",
)
# What is shown of a GPU, with its column and its unit.
FIGURES = {
    "utilisation": ("utilization_percent", "%"),
    "temperature": ("celsius", "C"),
    "power": ("watts", "W"),
    "clock": ("clock_mhz", "MHz"),
}
_RECENT_US = 10_000_000
_POWER_CAP = 0x04


class GpuFigures(msgspec.Struct):
    """These are means of the samples, but for the highest temperature and memory."""

    rank: int
    gpu: int
    samples: int
    utilization_percent: float | None
    celsius: int | None
    watts: float | None
    clock_mhz: float | None
    used_bytes: int | None
    slowed_share: float  # of the samples, those in which its clock was held down
    slowed_clock_mhz: float | None
    slowed_by: list[str]


def of_attempt(record: Record, attempt: int) -> list[GpuFigures]:
    """Leaves out the first step and the last, which last through the start-up and the exit."""
    inner = "step > 0 AND step < max(step) OVER (PARTITION BY rank)"
    return _reduce(record, attempt, inner) or _reduce(record, attempt, "true")


def latest(record: Record, attempt: int) -> list[GpuFigures]:
    return _reduce(record, attempt, f"us > max(us) OVER (PARTITION BY rank, gpu) - {_RECENT_US}")


def _reduce(record: Record, attempt: int, condition: str) -> list[GpuFigures]:
    query = f"""SELECT rank, gpu, count(*), avg(utilization_percent), max(celsius), avg(watts),
            avg(clock_mhz), max(used_bytes), count(*) FILTER (slowed_by > 0) / count(*),
            avg(clock_mhz) FILTER (slowed_by > 0), coalesce(bit_or(slowed_by), 0)
        FROM (
            SELECT *, {condition} AS is_wanted FROM gpus WHERE attempt = {attempt}
        ) WHERE is_wanted GROUP BY rank, gpu ORDER BY rank, gpu"""
    found = []
    for *row, bits in record.select(GPUS, query):
        reasons = dict.fromkeys(name for bit, name in SLOWED_BY.items() if bits & bit)
        row.append(list(reasons))
        found.append(GpuFigures(*row))
    return found


def over_steps(
    record: Record, attempt: int, gpu: GpuFigures, column: str, most_points: int
) -> list[tuple[int, float]]:
    query = f"""SELECT max(step), avg({column}) FROM (
            SELECT *, (step - min(step) OVER ()) * {most_points}
                // (max(step) OVER () - min(step) OVER () + 1) AS span
            FROM gpus WHERE attempt = {attempt} AND rank = {gpu.rank} AND gpu = {gpu.gpu}
                AND step IS NOT NULL AND {column} IS NOT NULL
        ) GROUP BY span ORDER BY span"""
    return list(record.select(GPUS, query))


def standing_out(gpus: list[GpuFigures]) -> list[GpuFigures]:
    """Puts the GPUs with the lowest clocks first, and of equal ones the hottest."""
    return sorted(gpus, key=lambda gpu: (round(gpu.clock_mhz or 0, -2), -(gpu.celsius or 0)))


def overview(gpus: list[GpuFigures]) -> str:
    texts = []
    if (busy := mean(gpu.utilization_percent for gpu in gpus)) is not None:
        texts.append(f"{busy:.0f}% utilised")
    if (watts := mean(gpu.watts for gpu in gpus)) is not None:
        texts.append(f"at {watts:.0f} W each")
    hottest = max(gpus, key=lambda gpu: gpu.celsius or 0, default=None)
    if hottest and hottest.celsius:
        texts.append(f"up to {hottest.celsius} C (rank {hottest.rank})")
    # Any busy GPU meets its power cap.
    slowed = [gpu for gpu in gpus if set(gpu.slowed_by) - {SLOWED_BY[_POWER_CAP]}]
    if slowed:
        texts.append(f"throttled on {name_ranks({gpu.rank for gpu in slowed})}")
    return ", ".join(texts)


def text(gpu: GpuFigures, name: str) -> str:
    """Words one of the FIGURES."""
    column, unit = FIGURES[name]
    value = getattr(gpu, column)
    return "-" if value is None else f"{value:,.0f} {unit}".replace(" %", "%")


def reasons_text(gpu: GpuFigures) -> str:
    return f"{listing(gpu.slowed_by)}, {gpu.slowed_share:.0%}" if gpu.slowed_by else ""


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
