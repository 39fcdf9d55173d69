"""Each rank's wall time in parts, its steps, and the lines responsible."""

import statistics
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from distlog.analysis.failures import endings
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.timing import step_phases, stretches
from distlog.analysis.timing.stretches import Stretch
from distlog.analysis.timing.times import TIMES, lines_query
from distlog.events.timing import (
    COMMUNICATION,
    COMPUTE,
    DATA,
    DEVICE,
    HOST,
    IN_A_STEP,
    OTHER,
    PARTS,
)

STARTUP = "startup"
PAUSES = (STARTUP, "evaluation", "checkpoint", "compile")  # the parts that are no part of a step
SHOWN_PARTS = (STARTUP, "data", "communication", "compute", *PAUSES[1:], "other")
Spent = dict[str, float]  # ms, by the names in SHOWN_PARTS
_TAIL = 0.95
_LIKE_THE_SLOWEST = 0.1  # in a mean, ranks that spend less at a line would hide the slow ones


class RankTime(msgspec.Struct, kw_only=True):
    rank: int
    steps: int
    wall_ms: float
    spent_ms: Spent
    unrecorded_ms: float  # counted under other: its last moments, or what the byte budget removed
    clock: str  # of the parts within a step
    # The rest leave out the first step, evaluation, checkpoints and compiling.
    median_step_ms: float | None
    p95_step_ms: float | None
    max_step_ms: float | None
    samples_per_second: float | None
    step_ms: Spent  # the mean step
    phases_ms: dict[str, float]  # of a TorchRec pipeline's sampled steps


class Period(msgspec.Struct, kw_only=True):
    """The mean of the ranks."""

    first_step: int
    last_step: int
    step_ms: Spent  # evaluation, checkpoints and compiling included


class CodeLine(msgspec.Struct, kw_only=True):
    line: str
    part: str
    ranks: list[int]  # on which it took long
    ms: float  # the mean of those


class Split(msgspec.Struct, kw_only=True):
    attempt: int
    ranks: list[RankTime]
    lines: list[CodeLine]
    samples_per_second: float | None = None  # of the whole job

    @property
    def median_step_ms(self) -> float | None:
        return _middle(rank.median_step_ms for rank in self.ranks)

    @property
    def p95_step_ms(self) -> float | None:
        return _middle(rank.p95_step_ms for rank in self.ranks)

    @property
    def spent_ms(self) -> Spent:
        return mean_of([rank.spent_ms for rank in self.ranks])

    @property
    def step_ms(self) -> Spent:
        return mean_of([rank.step_ms for rank in self.ranks if rank.median_step_ms is not None])

    @property
    def phases_ms(self) -> Spent:
        return mean_of([rank.phases_ms for rank in self.ranks if rank.phases_ms])

    @property
    def clock_text(self) -> str:
        if any(rank.clock == DEVICE for rank in self.ranks):
            return (
                "The parts of a step are measured by the GPU's clock, and all other times by the"
                " host's."
            )
        return "All times are measured by the host's clock."


def by_attempt(record: Record) -> dict[int, Split]:
    return {one.number: _split(record, one.number) for one in record.manifest.attempts}


def of_last_attempt(record: Record) -> Split:
    return record.derived(by_attempt)[record.manifest.attempts[-1].number]


def mean_of(splits: list[Spent]) -> Spent:
    names = dict.fromkeys(name for one in splits for name in one)
    return {name: sum(one.get(name, 0) for one in splits) / len(splits) for name in names}


def mean_step(steady: list[Stretch]) -> Spent:
    return {PARTS[part]: stretches.ms_a_step(steady, part) for part in IN_A_STEP}


def own_ms(step_ms: Spent) -> float:
    """All ranks' steps take as long. The slowest rank is the one that waits least."""
    return sum(step_ms.values()) - step_ms[PARTS[COMMUNICATION]]


def sample_rate(steady: list[Stretch]) -> float | None:
    """One rank's samples a second."""
    samples, stepping_ms = sum(s.samples for s in steady), sum(s.stepping_ms for s in steady)
    return samples / stepping_ms * 1000 if samples and stepping_ms else None


def named(stretch: Stretch) -> Spent:
    spent = {STARTUP: 0.0} | dict(zip(PARTS, stretch.spent_ms, strict=True))
    if stretch.is_startup:
        for part in (OTHER, COMPUTE, COMMUNICATION):
            spent[STARTUP] += spent[PARTS[part]]
            spent[PARTS[part]] = 0
    return {name: spent[name] for name in SHOWN_PARTS}


def periods(record: Record, attempt: int, most: int) -> list[Period]:
    """Equal spans of steps, without the first step."""
    means = (f"sum({name}_ms * inside / steps) / sum(inside)" for name in SHOWN_PARTS[1:])
    query = f"""
        WITH timed AS (
            SELECT *, min(first_step) OVER () AS start, max(first_step + steps) OVER () AS stop,
                ceil((stop - start) / {most})::BIGINT AS width
            FROM times
            WHERE attempt = {attempt} AND len(lengths_ms) > 0 AND steps > 0 AND NOT is_startup
        ), pieces AS (
            SELECT *,
                least(first_step + steps, first + width) - greatest(first_step, first) AS inside
            FROM (SELECT *, unnest(range(
                first_step - (first_step - start) % width, first_step + steps, width)) AS first
                FROM timed)
        )
        SELECT first, any_value(least(first + width, stop)) - 1, [{", ".join(means)}]
        FROM pieces GROUP BY first ORDER BY first"""
    return [
        Period(
            first_step=first, last_step=last, step_ms=dict(zip(SHOWN_PARTS[1:], ms, strict=True))
        )
        for first, last, ms in record.select(TIMES, query)
    ]


def _middle(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _split(record: Record, attempt: int) -> Split:
    ended = endings.of_attempt(record, attempt).ranks
    ranks = _ranks(record, attempt, ended)
    layout = record.derived(axes.by_attempt)[attempt]
    rate = layout.samples({rank.rank: rank.samples_per_second for rank in ranks})
    return Split(
        attempt=attempt, ranks=ranks, lines=_lines(record, attempt), samples_per_second=rate
    )


def _last_seen(ending: Ending | None) -> float:
    """Returns when a rank was last seen, if it had no chance to record its last window."""
    seen = ending and not ending.finished and ending.snapshot
    return seen.us / 1e6 if seen else 0


class _Sums(NamedTuple):
    """One rank's stretches, added up."""

    rank: int
    steps: int
    recorded_span_ms: float  # from the beginning of its first stretch to the end of its last
    end: float
    spent_ms: list[float]  # in the order of SHOWN_PARTS
    is_on_device: bool
    # The rest are of its steady stretches.
    samples_per_second: float | None
    step_ms: list[float]  # in the order of IN_A_STEP


def _sums(record: Record, attempt: int) -> list[_Sums]:
    spent = (f"sum({name}_ms)" for name in SHOWN_PARTS)
    step = (f"coalesce(sum({PARTS[p]}_ms * steady) / sum(steps * steady), 0)" for p in IN_A_STEP)
    query = f"""
        SELECT rank, sum(steps),
            (arg_max(us, place) - arg_min(us, place)) / 1000 + arg_min(total_ms, place),
            arg_max(us / 1e6, place), [{", ".join(spent)}], bool_or(clock = '{DEVICE}'),
            nullif(sum(samples * steady), 0) / nullif(sum(stepping_ms * steady), 0) * 1000,
            [{", ".join(step)}]
        FROM (SELECT *, if(is_steady AND steps > 0, 1, NULL) AS steady FROM times)
        WHERE attempt = {attempt} GROUP BY rank ORDER BY rank"""
    return [_Sums(*row) for row in record.select(TIMES, query)]


def _ranks(record: Record, attempt: int, ended: Mapping[int, Ending]) -> list[RankTime]:
    quantiles = stretches.step_quantiles(record, attempt, 0.5, _TAIL, 1)
    phases_ms, ranks = step_phases.of_pipeline(record, attempt), []
    for one in _sums(record, attempt):
        spent = dict(zip(SHOWN_PARTS, one.spent_ms, strict=True))
        lived_ms = one.recorded_span_ms + max(_last_seen(ended.get(one.rank)) - one.end, 0) * 1000
        unrecorded_ms = max(lived_ms - sum(spent.values()), 0)
        spent[PARTS[OTHER]] += unrecorded_ms + (0 if one.steps else spent.pop(STARTUP))
        spent = {name: round(spent.get(name, 0), 3) for name in SHOWN_PARTS}
        median_ms, p95_ms, max_ms = quantiles.get(one.rank, (None, None, None))
        ranks.append(
            RankTime(
                rank=one.rank,
                steps=one.steps,
                wall_ms=round(sum(spent.values()), 3),
                spent_ms=spent,
                unrecorded_ms=round(unrecorded_ms),
                clock=DEVICE if one.is_on_device else HOST,
                median_step_ms=median_ms,
                p95_step_ms=p95_ms,
                max_step_ms=max_ms,
                samples_per_second=one.samples_per_second,
                step_ms={PARTS[p]: ms for p, ms in zip(IN_A_STEP, one.step_ms, strict=True)},
                phases_ms=phases_ms.get(one.rank, {}),
            )
        )
    return ranks


def _lines(record: Record, attempt: int) -> list[CodeLine]:
    """Returns the lines outside the model, the costliest first."""
    query = f"""SELECT line, told, list(rank ORDER BY rank), avg(ms) AS mean_ms
        FROM (
            FROM ({lines_query(attempt, "NOT is_startup")}) WHERE told IN {DATA, OTHER}
            QUALIFY ms >= {_LIKE_THE_SLOWEST} * max(ms) OVER (PARTITION BY line, told)
        ) GROUP BY line, told ORDER BY mean_ms DESC, line, told"""
    return [
        CodeLine(line=line, part=PARTS[part], ranks=ranks, ms=ms)
        for line, part, ranks, ms in record.select(TIMES, query)
    ]
