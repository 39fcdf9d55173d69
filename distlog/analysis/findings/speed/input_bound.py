"""input_bound: most ranks wait long for their batches. A single such rank is a straggler."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.speed import busy_host
from distlog.analysis.record import Record
from distlog.analysis.timing import lost_time, stretches, times
from distlog.analysis.timing.evening import DATA_WAIT
from distlog.analysis.timing.lost_time import LostTime
from distlog.analysis.timing.stretches import Stretch
from distlog.analysis.timing.wording import span
from distlog.analysis.training.passes import PASSES
from distlog.analysis.wording import agreeing, count, duration, number
from distlog.events.timing import DATA, DEVICE, STARTING_WORKERS, Loader
from distlog.events.training import Pipeline

_LEAST_SHARE = 0.25  # of the steps in which it holds
_LEAST_SHARE_OF_RUN = 0.15
_LEAST_STEPS = 8
_LEAST_STARTS = 2  # of a loader's workers after the first step; one may be another loader's first


class _Waited(NamedTuple):
    """The steps in which one rank waited."""

    stretch: Stretch
    since: int | None  # None if from the start
    lasts: bool  # to the end


class _Wait(NamedTuple):
    step_ms: float
    total_ms: float


# A wait of either size is worth a warning. A tiny model's short job loses too little for one.
_WORTH_A_WARNING = (_Wait(step_ms=15, total_ms=1000), _Wait(step_ms=1, total_ms=60_000))


@busy_host.unknown_if_busy
def find(record: Record) -> Iterator[Finding]:
    if not (lost := record.derived(lost_time.of_last_attempt)) or not stretches.is_divided(record):
        return
    # Starting workers is a wait for data too, and must not get the advice to start more of them.
    reading_ms, starts_ms = lost.lost_ms(DATA_WAIT), lost.lost_ms(STARTING_WORKERS)
    if starts_ms <= reading_ms or _costs_much(reading_ms, lost):
        yield from _slow_reading(record, starts_ms)
    yield from _slow_starts(record, lost)


def _slow_starts(record: Record, lost: LostTime) -> Iterator[Finding]:
    attempt, wait_ms = record.manifest.attempts[-1].number, lost.lost_ms(STARTING_WORKERS)
    starts = lost.pauses.get(STARTING_WORKERS)
    if not starts or starts.steps < _LEAST_STARTS or not _costs_much(wait_ms, lost):
        return
    if not _costs_much(wait_ms - _cpu_wait_ms(record, attempt), lost):
        yield from busy_host.notes(record)
        return
    query = f"""SELECT site, list(DISTINCT rank ORDER BY rank) FROM passes
        WHERE attempt = {attempt} AND workers > 0 AND NOT is_persistent
        GROUP BY site ORDER BY max(loop_start_ms) DESC, site LIMIT 1"""
    site, ranks = next(record.select(PASSES, query), (None, []))
    loader, place = _loader(record, attempt, [site] if site else []), f", at {site}" if site else ""
    yield Finding(
        code="input_bound",
        severity=WARNING,
        ranks=ranks,
        attempt=attempt,
        summary=f"each epoch waits for the DataLoader's workers to start{place}. This wait costs"
        f" {wait_ms / lost.step_ms:.0%} of the {span(lost.step_ms)} step, which would take"
        f" {span(lost.step_ms - wait_ms)} without it.",
        evidence=[
            f"The waits for each epoch's first batch add up to {span(wait_ms * lost.steps)} in"
            f" {count(lost.steps, 'step')}.",
            *([_loader_text(loader)] if loader else []),
        ],
        advice="Pass persistent_workers=True to the DataLoader, so that its workers start once.",
    )


def _costs_much(wait_ms: float, lost: LostTime) -> bool:
    is_large_share = wait_ms >= _LEAST_SHARE_OF_RUN * lost.step_ms
    return is_large_share and _is_worth_it(wait_ms * lost.steps, lost.steps)


def _cpu_wait_ms(record: Record, attempt: int) -> float:
    """Returns the most that a rank's starts can have waited for a CPU, for each of its steps."""
    query = f"""SELECT sum(if(pauses_ms['{STARTING_WORKERS}'] > 0, cpu_wait_ms, 0)
            + workers_cpu_wait_ms) / sum(steps) AS ms
        FROM times WHERE attempt = {attempt} AND NOT is_startup
        GROUP BY rank HAVING sum(steps) > 0 ORDER BY ms DESC LIMIT 1"""
    return record.number(times.TIMES, query)


def _slow_reading(record: Record, starts_ms: float) -> Iterator[Finding]:
    """`starts_ms` is what each step loses, on average, to starting workers."""
    attempt = record.manifest.attempts[-1]
    query = f"""SELECT sum(data_ms) >= {_LEAST_SHARE_OF_RUN} * sum(stepping_ms) FROM times
        WHERE attempt = {attempt.number} AND is_steady GROUP BY rank"""
    may_wait = [may for (may,) in record.select(times.TIMES, query)]
    ranks, waiting = len(may_wait), {}
    if sum(may_wait) <= ranks / 2:
        return
    for rank, steady in stretches.steady(record, attempt.number):
        if found := _waiting(steady):
            since = None if found[0] is steady[0] else found[0].first_step
            waiting[rank] = _Waited(stretches.joined(found), since, found[-1] is steady[-1])
    if len(waiting) <= ranks / 2:
        return
    if sum(not _is_short_of_cpu(one.stretch, starts_ms) for one in waiting.values()) <= ranks / 2:
        yield from busy_host.notes(record)
        return
    usual = sorted(waiting.values(), key=lambda one: one.since or 0)[len(waiting) // 2]
    pooled = [one.stretch for one in waiting.values()]
    # A plain loop fetches a step's batch at the end of the step before.
    step = 0 if usual.since is None else usual.since + (not record.typed(Pipeline))
    wait_ms, step_ms = stretches.ms_a_step(pooled, DATA), stretches.ms_a_step(pooled)
    lines_ms = times.lines_ms(record, attempt.number, stretches.places(pooled))
    lines = [(line, ms) for (part, line), ms in lines_ms.most_common() if part == DATA]
    waited_ms = sum(one.spent_ms[DATA] for one in pooled)
    loader = _loader(record, attempt.number, [line for line, _ in lines[:1]])
    places = [line for line, ms in lines[:1] if ms > waited_ms / 3]
    if loader and loader.workers and loader.reads_at:  # the rank itself only waits for them
        places = [loader.reads_at]
    is_everyone = len(waiting) == attempt.world_size
    who = "every rank waits" if is_everyone else agreeing(waiting, "waits", "wait")
    until = "on" if usual.lasts else f"to step {usual.stretch.last_step}"
    clock = "GPU's" if usual.stretch.clock == DEVICE else "host's"
    yield Finding(
        code="input_bound",
        severity=WARNING,
        ranks=sorted(waiting),
        step=step,
        attempt=attempt.number,
        summary=f"from step {step} {until}, {who} for data for {number(wait_ms)} ms of each"
        f" {number(step_ms)} ms step{''.join(f', at {place}' for place in places)}.",
        evidence=[
            f"The waits add up to {duration(waited_ms / len(waiting) / 1000)} on each rank, by the"
            f" {clock} clock.",
            *(
                f"{ms / waited_ms:.0%} of the wait is at {line}."
                for line, ms in lines[:3]
                if ms > waited_ms / 20
            ),
            *([_loader_text(loader)] if loader else []),
        ],
        advice=_advice(loader, _refilling_ms(record, attempt.number) / waited_ms),
    )


def _waiting(steady: list[Stretch]) -> list[Stretch]:
    """Returns the run of steps in which the wait for data most exceeds `_LEAST_SHARE`."""
    best, best_excess, begin, excess = (0, 0), 0.0, 0, 0.0
    for place, one in enumerate(steady):
        if excess <= 0:
            begin, excess = place, 0
        excess += one.spent_ms[DATA] - _LEAST_SHARE * one.stepping_ms
        if excess > best_excess:
            best, best_excess = (begin, place + 1), excess
    found = steady[best[0] : best[1]]
    # Any loader takes a large share of a tiny step, so such early steps are left out.
    slight_ms = stretches.ms_a_step(found, DATA) / 10
    beyond_ms = (one.spent_ms[DATA] - slight_ms * one.steps for one in found)
    so_far_ms = list(itertools.accumulate(beyond_ms, initial=0))
    found = found[so_far_ms.index(min(so_far_ms)) :]
    waits = [one.spent_ms[DATA] for one in found]
    total_ms, steps = sum(waits), sum(one.steps for one in found)
    is_one_pause = any(one.steps == 1 and one.spent_ms[DATA] > total_ms / 2 for one in found)
    is_slight = total_ms < _LEAST_SHARE_OF_RUN * sum(one.stepping_ms for one in steady)
    if steps < _LEAST_STEPS or is_one_pause or is_slight:
        return []
    return found if _is_worth_it(total_ms, steps) else []


def _is_worth_it(total_ms: float, steps: int) -> bool:
    return any(
        total_ms / steps >= least.step_ms and total_ms >= least.total_ms
        for least in _WORTH_A_WARNING
    )


def _is_short_of_cpu(waited: Stretch, starts_ms: float) -> bool:
    """Says whether the wait would be too short to name, had rank and workers always had a CPU."""
    cpu_wait_ms = waited.cpu_wait_ms + waited.workers_cpu_wait_ms
    data_ms, all_starts_ms = waited.spent_ms[DATA], starts_ms * waited.steps
    # Starting workers is a wait for data too. Where a lack of CPUs explains most of the reading,
    # the starts are left out, or they would pass for slow reading.
    explains_most_reading = cpu_wait_ms > (data_ms - all_starts_ms) / 2
    explained_ms = cpu_wait_ms + all_starts_ms if explains_most_reading else cpu_wait_ms
    left_ms = data_ms - explained_ms
    is_slight = left_ms < _LEAST_SHARE * (waited.stepping_ms - explained_ms)
    return is_slight or not _is_worth_it(left_ms, waited.steps)


def _loader(record: Record, attempt: int, lines: list[str]) -> Loader | None:
    """Returns the job's only loader, or else the one that is iterated at the waiting line."""
    known = list(
        {(e.data.dataset, e.data.site): e.data for e in record.typed(Loader, attempt)}.values()
    )
    fitting = known if len(known) == 1 else [one for one in known if one.site in lines]
    return fitting[0] if len(fitting) == 1 else None


def _loader_text(loader: Loader) -> str:
    reads = f", which reads at {loader.reads_at}" if loader.reads_at else ""
    return f"The DataLoader has num_workers={loader.workers}, over a {loader.dataset}{reads}."


def _refilling_ms(record: Record, attempt: int) -> float:
    """Adds up all ranks' waits for the first batch of persistent workers' later passes."""
    query = f"""SELECT sum(ms) FROM (
        SELECT max(loop_start_ms) - min(loop_start_ms) AS ms FROM passes
        WHERE attempt = {attempt} AND is_persistent AND NOT no_grad GROUP BY rank, loop)"""
    return record.number(PASSES, query)


def _advice(loader: Loader | None, refilling_share: float) -> str:
    if refilling_share > 1 / 2:
        return (
            "Most of the wait is for an epoch's first batch, since workers read ahead only within"
            " an epoch. Give the DataLoader a sampler that goes on through several epochs."
        )
    if not loader:
        return "Build the batches faster, or build them in other processes while the model runs."
    if not loader.workers:
        return "Give the DataLoader workers, so that it reads while the model runs."
    return "Make reading a sample faster, or give the DataLoader more workers if cores are free."


def _compared(record: Record) -> str:
    steps = count(stretches.steady_steps(record, record.manifest.attempts[-1].number), "step")
    return f"most ranks had no lasting wait for data of a quarter of a step or more, in {steps}"


CHECK = Check(
    Stage.SPEED,
    find,
    {"input_bound": Scope((facts.data_waits,), _compared)},
)
