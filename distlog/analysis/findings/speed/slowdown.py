"""slowdown: the steps have become lastingly slower."""

import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.speed import busy_host
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches, times
from distlog.analysis.timing.stretches import Stretch, cpu_wait_a_step, ms_a_step
from distlog.analysis.wording import count, duration, number
from distlog.events.ranks import name_ranks
from distlog.events.timing import COMMUNICATION, COMPUTE, DATA, IN_A_STEP, OTHER, PARTS

_LEAST_STEPS = 10  # both before and after
_MOSTLY = 0.8  # the share of the steps since a change that must be slow
_OWN_PARTS = (DATA, COMPUTE, OTHER)
# With this share of the growth in one thread's wait for a CPU, the waits of the other ranks and of
# the threads that communicate can be the rest.
_BUSIER_HOST_SHARE = 0.1


class _Slowdown(NamedTuple):
    ratio: float
    extra_ms: float  # in each step
    lost_ms: float  # in all


# Caches and changing CPU clocks cause smaller slowdowns than any of these.
_WORTH_A_WARNING = (
    _Slowdown(ratio=2, extra_ms=25, lost_ms=2_000),
    _Slowdown(ratio=1.5, extra_ms=10, lost_ms=20_000),
    _Slowdown(ratio=1.2, extra_ms=1, lost_ms=120_000),
)


class _Slower(NamedTuple):
    step: int  # from which on
    early: range  # the steps that are compared
    late: range
    lost_ms: float


@busy_host.unknown_if_busy
def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1].number
    if not (stretches.is_divided(record) and _may_have_slowed(record, attempt)):
        return
    ranks = {rank: _slower(steady) for rank, steady in stretches.steady(record, attempt)}
    slowed = sorted(filter(None, ranks.values()), key=lambda one: one.step)
    if len(slowed) <= len(ranks) / 2:
        return
    slower, early, late = slowed[len(slowed) // 2], {}, {}
    for rank, steady in stretches.steady(record, attempt):
        early[rank], late[rank] = _within(steady, slower.early), _within(steady, slower.late)
    before, after = (_median([s for r in ranks for s in side[r]]) for side in (early, late))
    # A rank that only waits for the others is as slow as they are.
    grown = {r: ms_a_step(late[r], *_OWN_PARTS) - ms_a_step(early[r], *_OWN_PARTS) for r in ranks}
    if _is_short_of_cpu(slower, before, after, grown, early, late):
        yield from busy_host.notes(record)
        return
    causes = [rank for rank, ms in grown.items() if ms > (after - before) / 2]
    was, now = ([s for rank in causes or ranks for s in side[rank]] for side in (early, late))
    part = max(IN_A_STEP, key=lambda part: ms_a_step(now, part) - ms_a_step(was, part))
    line = _grown_line(record, was, now, after - before) if causes else None
    at_fault = causes if len(causes) <= len(ranks) / 2 else []
    where = f" on {name_ranks(at_fault)}" if at_fault else ""
    yield Finding(
        code="slowdown",
        severity=WARNING,
        ranks=at_fault,
        step=slower.step,
        attempt=attempt,
        summary=f"from step {slower.step} on, the step has grown from {number(before)} ms to"
        f" {number(after)} ms. The extra time goes to {line or _NAMES[part]}{where}.",
        evidence=[
            f"In a step, {_NAMES[part]} took {number(ms_a_step(was, part))} ms in steps"
            f" {_span(slower.early)}, and {number(ms_a_step(now, part))} ms in steps"
            f" {_span(slower.late)}.",
            f"The slowdown has cost {duration(slower.lost_ms / 1000)}.",
        ],
        advice="Look for something that grows, or that changed at that step. `distlog perf` shows"
        " the split over time.",
    )


def _is_short_of_cpu(
    slower: _Slower,
    before_ms: float,
    after_ms: float,
    grown_ms: dict[int, float],
    early: dict[int, list[Stretch]],
    late: dict[int, list[Stretch]],
) -> bool:
    """Says whether the host got busier, and no rank's own work grew by enough beyond that."""
    busier_ms = {rank: _cpu_wait_ms(late[rank]) - _cpu_wait_ms(early[rank]) for rank in early}
    if after_ms <= before_ms or max(busier_ms.values()) < _BUSIER_HOST_SHARE * (
        after_ms - before_ms
    ):
        return False
    extra_ms = max(grown_ms[rank] - max(busier_ms[rank], 0) for rank in early)
    return not _is_worth_it(
        1 + extra_ms / max(before_ms, 1e-9),
        extra_ms,
        slower.lost_ms * extra_ms / (after_ms - before_ms),
    )


def _cpu_wait_ms(steady: list[Stretch]) -> float:
    """A rank waits for data while its loader's workers wait for a CPU."""
    workers_ms = sum(min(one.workers_cpu_wait_ms, one.spent_ms[DATA]) for one in steady)
    return cpu_wait_a_step(steady) + workers_ms / max(sum(one.steps for one in steady), 1)


def _is_worth_it(ratio: float, extra_ms: float, lost_ms: float) -> bool:
    return any(
        ratio >= least.ratio and extra_ms >= least.extra_ms and lost_ms >= least.lost_ms
        for least in _WORTH_A_WARNING
    )


def _may_have_slowed(record: Record, attempt: int) -> bool:
    """On most ranks the last tenth is slower than some block, which `_slower` requires."""
    query = f"""
        SELECT sum(stepping_ms) FILTER (is_late) / sum(steps) FILTER (is_late)
            >= {min(least.ratio for least in _WORTH_A_WARNING)} * min(block_ms) FILTER (NOT is_late)
        FROM (
            SELECT *, sum(stepping_ms) OVER block / sum(steps) OVER block AS block_ms FROM (
                SELECT rank, steps, stepping_ms,
                    (sum(steps) OVER backwards - steps)::BIGINT AS steps_after,
                    greatest(sum(steps) OVER whole // 20, {_LEAST_STEPS})::BIGINT AS block_steps,
                    steps_after < {_LEAST_STEPS} OR sum(stepping_ms) OVER backwards - stepping_ms
                        < sum(stepping_ms) OVER whole / 10 AS is_late
                FROM times WHERE attempt = {attempt} AND is_steady
                WINDOW whole AS (PARTITION BY rank), backwards AS (whole ORDER BY place DESC)
            ) WINDOW block AS (PARTITION BY rank ORDER BY steps_after + steps DESC
                RANGE BETWEEN CURRENT ROW AND block_steps - 1 FOLLOWING)
        ) GROUP BY rank"""
    slower = [is_slower for (is_slower,) in record.select(times.TIMES, query)]
    return slower.count(True) > len(slower) / 2


def _span(steps: range) -> str:
    return f"{steps[0]}-{steps[-1]}"


def _median(steady: list[Stretch]) -> float:
    return stretches.step_quantile(steady, 0.5) or 0


def _within(steady: list[Stretch], steps: range) -> list[Stretch]:
    def overlap(one: Stretch) -> float:
        inside = range(
            max(one.first_step, steps.start), min(one.first_step + one.steps, steps.stop)
        )
        return len(inside) / one.steps

    inside = [one for one in steady if overlap(one) >= 0.5]
    return [stretches.joined(inside or [max(steady, key=overlap)])]


def _steps_of(steady: list[Stretch]) -> range:
    return range(
        steady[0].first_step,
        max(steady[-1].first_step + steady[-1].steps, steady[0].first_step + 1),
    )


def _slower(steady: list[Stretch]) -> _Slower | None:
    late = _last_tenth(steady)
    blocks = _blocks(steady[: -len(late)], sum(one.steps for one in steady) // 20)
    if not blocks:
        return None
    # The first steps may be slow too, so the fastest of the early blocks is the measure.
    early = min(blocks[: len(blocks) // 2 + 1], key=_median)
    before, after = _median(early), _median(late)
    has_more_work = _samples_a_step(late) > 1.1 * _samples_a_step(early) > 0
    if before <= 0 or after <= before or has_more_work:
        return None
    # Steps of two kinds in turn can tip a median, and one long step a mean.
    ratio = min(after / before, ms_a_step(late) / max(ms_a_step(early), 1e-9))
    slow = _slow_end(
        steady[steady.index(early[0]) :], before + min(before / 2, (after - before) / 2)
    )
    lost_ms = sum((min(_median([one]), after) - before) * one.steps for one in slow)
    if not _is_worth_it(ratio, after - before, lost_ms) or len(slow) < len(late):
        return None
    return _Slower(slow[0].first_step, _steps_of(early), _steps_of(late), lost_ms)


def _samples_a_step(steady: list[Stretch]) -> float:
    return statistics.median(one.samples / one.steps for one in steady)


def _last_tenth(steady: list[Stretch]) -> list[Stretch]:
    """Returns the last tenth of the time, or more if that has too few steps."""
    left_ms, left_steps = sum(one.stepping_ms for one in steady) / 10, _LEAST_STEPS
    for taken, one in enumerate(reversed(steady), start=1):
        left_ms, left_steps = left_ms - one.stepping_ms, left_steps - one.steps
        if left_ms <= 0 and left_steps <= 0:
            return steady[-taken:]
    return steady


def _blocks(steady: list[Stretch], steps: int) -> list[list[Stretch]]:
    blocks, block, held = [], [], 0
    for one in steady:
        block.append(one)
        if (held := held + one.steps) >= max(steps, _LEAST_STEPS):
            blocks.append(block)
            block, held = [], 0
    return blocks


def _slow_end(steady: list[Stretch], limit_ms: float) -> list[Stretch]:
    """The last stretches, from where the steps have mostly been over the limit."""
    votes = [
        s.steps * (1 - _MOSTLY if _median([s]) > limit_ms else -_MOSTLY) for s in reversed(steady)
    ]
    sums = list(itertools.accumulate(votes, initial=0))
    return steady[len(steady) - sums.index(max(sums)) :]


def _grown_line(
    record: Record, was: list[Stretch], now: list[Stretch], grown_ms: float
) -> str | None:
    attempt = record.manifest.attempts[-1].number
    before, after = (times.lines_ms(record, attempt, stretches.places(s)) for s in (was, now))
    steps_before, steps_after = (sum(one.steps for one in side) for side in (was, now))
    grown = {
        line: ms / steps_after - before[line] / steps_before
        for line, ms in after.items()
        if line[0] != COMMUNICATION
    }
    line = max(grown, key=grown.__getitem__, default=None)
    return line[1] if line and grown[line] > grown_ms / 2 else None


_NAMES = {DATA: "waiting for data", OTHER: "code outside the model"}
_NAMES |= {part: PARTS[part] for part in (COMMUNICATION, COMPUTE)}


def _compared(record: Record) -> str:
    steps = count(stretches.steady_steps(record, record.manifest.attempts[-1].number), "step")
    return f"the job's own work was not much slower at the end than at the start, over {steps}"


CHECK = Check(Stage.SLOWDOWN, find, {"slowdown": Scope((facts.step_times,), _compared)})
