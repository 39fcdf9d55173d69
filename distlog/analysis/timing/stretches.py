"""Reads the table of times as each rank's stretches of steps.

Python is slow for all ranks of a large run, so let a query choose the ranks that are worth reading.
"""

import itertools
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from distlog.analysis.record import Record
from distlog.analysis.timing.times import TIMES
from distlog.events.timing import IN_A_STEP, TimeWindow


class Stretch(msgspec.Struct, gc=False):
    places: list[int]  # its rows in the table
    last_step: int | None
    steps: int
    end: float  # on the rank's own clock
    spent_ms: list[float]  # in the order of PARTS
    lengths_ms: list[float]
    samples: int
    clock: str
    is_startup: bool  # all up to the end of the first step
    is_steady: bool  # its steps say how fast the job is
    cpu_wait_ms: float
    workers_cpu_wait_ms: float

    @property
    def first_step(self) -> int:
        return max((self.last_step or 0) - self.steps + 1, 0)

    @property
    def total_ms(self) -> float:
        return sum(self.spent_ms)

    @property
    def stepping_ms(self) -> float:
        return sum(self.spent_ms[part] for part in IN_A_STEP)


def read(record: Record, attempt: int, where: str = "true") -> Iterator[tuple[int, list[Stretch]]]:
    """Yields each rank with its stretches, so that only one rank's are in memory."""
    query = f"""SELECT rank, [place], step, steps, us / 1e6, spent_ms, lengths_ms, samples, clock,
        is_startup, is_steady, cpu_wait_ms, workers_cpu_wait_ms
        FROM times WHERE attempt = {attempt} AND {where} ORDER BY place"""
    for rank, rows in itertools.groupby(record.select(TIMES, query), lambda row: row[0]):
        yield rank, [Stretch(*row[1:]) for row in rows]


def steady(record: Record, attempt: int) -> Iterator[tuple[int, list[Stretch]]]:
    """Yields each rank that has steady stretches, with those."""
    return read(record, attempt, "is_steady")


def step_quantiles(record: Record, attempt: int, *shares: float) -> dict[int, list[float]]:
    """Gives what `step_quantile` does for each rank's steady stretches, once for each share."""
    quantiles = (f"min(ms) FILTER (reached >= {share} - 1e-12)" for share in shares)
    query = f"""SELECT rank, [{", ".join(quantiles)}] FROM (
        SELECT rank, ms, sum(weight) OVER (PARTITION BY rank ORDER BY ms) AS so_far,
            so_far / sum(weight) OVER (PARTITION BY rank) AS reached
        FROM (SELECT rank, unnest(lengths_ms) AS ms, steps / len(lengths_ms) AS weight
            FROM times WHERE attempt = {attempt} AND is_steady)
    ) GROUP BY rank"""
    return dict(record.select(TIMES, query))


def longest_step_ms(record: Record, attempt: int) -> float:
    """Returns the longest step but the first of any rank, with its evaluation and checkpoints."""
    query = f"SELECT max(longest_ms) FROM times WHERE attempt = {attempt} AND NOT is_startup"
    return record.number(TIMES, query)


def steady_steps(record: Record, attempt: int) -> int:
    """Returns the most steady steps that a rank has."""
    query = f"""SELECT sum(steps) AS steps FROM times WHERE attempt = {attempt} AND is_steady
        GROUP BY rank ORDER BY steps DESC LIMIT 1"""
    return record.number(TIMES, query)


def paused_steps(record: Record, attempt: int) -> list[int]:
    """These steps also waited for a rank's evaluation, checkpoint or compiling."""
    query = f"""SELECT DISTINCT unnest(range(first_step, first_step + steps)) FROM times
        WHERE attempt = {attempt} AND waits_for_pause"""
    return [step for (step,) in record.select(TIMES, query)]


def is_divided(record: Record) -> bool:
    """The run recorded the parts of its steps, and not only their lengths."""
    return TimeWindow.kind in record.kinds


def joined(stretches: list[Stretch]) -> Stretch:
    """Adds up one rank's consecutive stretches. Only the median of their lengths is kept."""
    median_ms = step_quantile(stretches, 0.5)
    return replace(
        stretches[-1],
        steps=sum(one.steps for one in stretches),
        spent_ms=list(map(sum, zip(*(one.spent_ms for one in stretches), strict=True))),
        lengths_ms=[] if median_ms is None else [median_ms],
        samples=sum(one.samples for one in stretches),
        cpu_wait_ms=sum(one.cpu_wait_ms for one in stretches),
        workers_cpu_wait_ms=sum(one.workers_cpu_wait_ms for one in stretches),
        places=places(stretches),
    )


def step_quantile(stretches: Iterable[Stretch], share: float) -> float | None:
    weighed = sorted((ms, s.steps / len(s.lengths_ms)) for s in stretches for ms in s.lengths_ms)
    left = share * sum(weight for _, weight in weighed)
    return next((ms for ms, weight in weighed if (left := left - weight) <= 1e-9), None)


def ms_a_step(stretches: list[Stretch], *parts: int) -> float:
    spent = sum(one.spent_ms[part] for one in stretches for part in parts or IN_A_STEP)
    return spent / max(sum(one.steps for one in stretches), 1)


def cpu_wait_a_step(stretches: list[Stretch]) -> float:
    return sum(one.cpu_wait_ms for one in stretches) / max(sum(one.steps for one in stretches), 1)


def places(stretches: list[Stretch]) -> list[int]:
    return [place for one in stretches for place in one.places]
