"""Charges the time that the mean step loses to its causes.

Pauses may be rare, so they are counted in every step. The rest comes from the timed steps.
"""

import collections
from collections.abc import Callable
from operator import methodcaller
from typing import NamedTuple

import msgspec

from distlog.analysis.record import Record
from distlog.analysis.timing import evening
from distlog.analysis.timing.evening import (
    CPU_WAIT,
    DATA_WAIT,
    INPUTS,
    PAUSES,
    SLOW_RANK,
    STAGE,
    THROTTLED,
    UNKNOWN,
    EvenedStep,
)
from distlog.analysis.timing.times import TIMES
from distlog.events.timing import COLLECTING, COMPILING, PRUNING, STARTING_WORKERS

NAMES = {
    COLLECTING: "garbage collection",
    COMPILING: "compiling",
    PRUNING: "ITEP passes",
    STARTING_WORKERS: "a loader's workers starting",
    CPU_WAIT: "waiting for a CPU",
    DATA_WAIT: "waiting for data",
    INPUTS: "longer inputs",
    THROTTLED: "a throttled GPU",
    SLOW_RANK: "a slower rank, cause unknown",
    STAGE: "a heavier stage",
    UNKNOWN: "unknown",
}
_IMBALANCES = (INPUTS, THROTTLED, SLOW_RANK, STAGE, UNKNOWN)
_LEAST_SHARE = 0.01  # of the step, for a cause to be listed
_ALIKE_STEPS = 0.8  # with fewer of the furthest rank's steps, a rank counts in another way
_MOSTLY = 0.9  # the ranks that are named account for so much of a cause
# The kernel does not say in which part of a step a rank waited for a CPU. So a lasting difference
# between ranks may be up to this share of those waits, and mean nothing.
_CPU_WAIT_DOUBT = 0.5
_STEPPING = "len(lengths_ms) > 0 AND steps > 0 AND NOT is_startup"


class Cause(msgspec.Struct, kw_only=True):
    cause: str
    lost_ms: float  # in the mean step
    share_of_step: float
    step_without_ms: float
    ranks: list[int]  # that the others waited for; none if all were held up together


class Pauses(NamedTuple):
    steps: int  # in which a rank paused, or fewer if there were very many
    mean_ms: float  # of a step on the mean rank, which is their cost if all ranks pause at once


class LostTime(NamedTuple):
    steps: int
    step_ms: float  # the mean, with compiling but without evaluation and checkpoints
    causes: list[Cause]  # the costliest first
    timed: list[EvenedStep]
    pauses: dict[str, Pauses]  # by cause

    def lost_ms(self, cause: str) -> float:
        return next((one.lost_ms for one in self.causes if one.cause == cause), 0)


class _Job(NamedTuple):
    ranks: int
    fewest_steps: int
    steps: int
    step_ms: float
    least_data_ms: float  # in a step, on the rank that waits least for data


Blame = dict[str, dict[int, float]]  # ms in the mean step, by cause and rank


def _no_blame() -> Blame:
    return collections.defaultdict(lambda: collections.defaultdict(float))


def count_alike(fewest_steps: int, most_steps: int) -> bool:
    """With uneven accumulation, one step's number means another moment on each rank."""
    return fewest_steps >= _ALIKE_STEPS * most_steps


def of_last_attempt(record: Record) -> LostTime | None:
    return of_attempt(record, record.manifest.attempts[-1].number)


def of_attempt(record: Record, attempt: int) -> LostTime | None:
    """Returns None if the attempt made no step after its first."""
    if not (job := _job(record, attempt)):
        return None
    is_in_step = count_alike(job.fewest_steps, job.steps)
    timed = evening.evened_steps(record, attempt, job.steps) if is_in_step else []
    unpaused_ms = _mean(timed, lambda one: one.step_ms - one.lost_ms(PAUSES))
    paused, pauses = _pauses(record, attempt, job, unpaused_ms)
    left_ms = max(job.step_ms - sum(sum(ranks.values()) for ranks in paused.values()), 0)
    # The timed steps may be slower than the mean step, since the early ones are among them.
    blame = paused | _of_timed_steps(timed, min(left_ms / unpaused_ms, 1) if unpaused_ms else 1)
    lost_ms = {cause: sum(ranks.values()) for cause, ranks in blame.items()}
    # This also has the steps that were not timed, and the generators that only the stack shows.
    lost_ms[DATA_WAIT] = max(lost_ms.get(DATA_WAIT, 0), job.least_data_ms)
    shared_ms = {cause: one.mean_ms for cause, one in pauses.items()}
    shared_ms[DATA_WAIT] = job.least_data_ms
    causes = [
        Cause(
            cause=cause,
            lost_ms=round(min(ms, job.step_ms), 3),
            share_of_step=min(ms / job.step_ms, 1),
            step_without_ms=round(max(job.step_ms - ms, 0), 3),
            ranks=_waited_for(record, attempt, cause, blame[cause])
            if job.ranks > 1 and shared_ms.get(cause, 0) < ms * _MOSTLY
            else [],
        )
        for cause, ms in sorted(lost_ms.items(), key=lambda pair: -pair[1])
        if ms >= _LEAST_SHARE * job.step_ms
    ]
    return LostTime(job.steps, job.step_ms, causes, timed, pauses)


def _job(record: Record, attempt: int) -> _Job | None:
    """The others wait for a rank that saves or evaluates alone, so its step is the true one."""
    query = f"""
        SELECT count(*), min(steps), max(steps), min(step_ms), greatest(min(data_ms), 0) FROM (
            SELECT sum(steps) AS steps, sum(stepping_ms + compile_ms) / sum(steps) AS step_ms,
                sum(data_ms - cpu_wait_ms - workers_cpu_wait_ms
                    - coalesce(pauses_ms['{STARTING_WORKERS}'], 0)) / sum(steps) AS data_ms
            FROM times WHERE attempt = {attempt} AND {_STEPPING} GROUP BY rank
        ) HAVING min(step_ms) > 0"""
    return next((_Job(*row) for row in record.select(TIMES, query)), None)


def _mean(timed: list[EvenedStep], value: Callable[[EvenedStep], float]) -> float:
    return sum(value(one) * one.weight for one in timed) / (sum(one.weight for one in timed) or 1)


def _pauses(
    record: Record, attempt: int, job: _Job, unpaused_ms: float
) -> tuple[Blame, dict[str, Pauses]]:
    """Charges each step to the rank that paused longest in it.

    A pause costs no more than its step took longer: a busy GPU or a later stage can hide it.
    """
    query = f"""
        WITH windows AS NOT MATERIALIZED (
            FROM times WHERE attempt = {attempt} AND {_STEPPING} AND len(pauses) > 0
        ), listed AS MATERIALIZED (
            SELECT rank, TRY_CAST(p[1] AS BIGINT) AS step, p[2] AS cause,
                TRY_CAST(p[3] AS DOUBLE) AS ms, TRY_CAST(p[4] AS DOUBLE) AS step_ms
            FROM (SELECT rank, unnest(pauses) AS p FROM windows)
            WHERE ms > 0 AND isfinite(ms)
                AND cause IN {COLLECTING, COMPILING, PRUNING, STARTING_WORKERS}
        ), longest AS (
            SELECT step, rank, sum(ms) AS paused_ms, if(bool_or(cause = '{COMPILING}'), paused_ms,
                least(paused_ms, greatest(max(step_ms) - {unpaused_ms}, 0))) AS cost_ms
            FROM listed GROUP BY step, rank
            QUALIFY row_number() OVER (PARTITION BY step ORDER BY cost_ms DESC, rank) = 1
        ), totals AS (
            SELECT cause, sum(ms) AS total_ms FROM (
                SELECT unnest(map_keys(pauses_ms)) AS cause, unnest(map_values(pauses_ms)) AS ms
                FROM windows) GROUP BY cause
        ), samples AS (SELECT cause, sum(ms) AS listed_ms FROM listed GROUP BY cause)
        -- Frequent pauses are listed for only some steps, which stand for the others.
        SELECT cause, rank, sum(ms * cost_ms / paused_ms * total_ms / listed_ms),
            any_value(total_ms), sum(count(*)) OVER (PARTITION BY cause)
        FROM listed JOIN longest USING (step, rank) JOIN totals USING (cause)
        JOIN samples USING (cause) GROUP BY cause, rank"""
    blame = _no_blame()
    pauses = {}
    for cause, rank, cost_ms, total_ms, steps in record.select(TIMES, query):
        blame[cause][rank] = cost_ms / job.steps
        pauses[cause] = Pauses(steps, total_ms / job.steps / job.ranks)
    return blame, pauses


def _of_timed_steps(timed: list[EvenedStep], scale: float) -> Blame:
    means = {cause: _mean(timed, methodcaller("lost_ms", cause)) for cause in _IMBALANCES}
    # Ranks that do not wait for each other lose nothing by being unlike.
    waited_share = min(
        _mean(timed, lambda one: one.longest_wait_ms) / (sum(means.values()) or 1), 1
    )
    doubt_ms = _CPU_WAIT_DOUBT * _mean(timed, lambda one: one.cpu_wait_ms)
    doubtful = [cause for cause in (SLOW_RANK, STAGE) if means[cause] < doubt_ms]
    steps = sum(one.weight for one in timed)
    blame = _no_blame()
    for one in timed:
        for cause, rank in zip(evening.CAUSES, one.waited_for, strict=True):
            ms = one.lost_ms(cause) * one.weight / steps * scale
            ms *= waited_share if cause in _IMBALANCES else 1
            if cause != PAUSES:
                blame[UNKNOWN if cause in doubtful else cause][rank] += ms
    return blame


def _waited_for(record: Record, attempt: int, cause: str, lost_ms: dict[int, float]) -> list[int]:
    ranks, left_ms = [], _MOSTLY * sum(lost_ms.values())
    for rank, ms in sorted(lost_ms.items(), key=lambda pair: -pair[1]):
        if left_ms > 0:
            ranks.append(rank)
            left_ms -= ms
    if cause == STAGE:
        stages = evening.stages(record, attempt)
        heavier = {stages.get(rank) for rank in ranks}
        return sorted(rank for rank, stage in stages.items() if stage in heavier)
    return sorted(ranks)
