"""How long the ranks' steps took."""

import collections
import statistics
from collections.abc import Iterable

import msgspec

from distlog.analysis.record import Record
from distlog.events.job import Steps
from distlog.events.measured import Phases

_MEANINGS = {
    "between": "the time from the end of one step to the start of the next, such as loading data",
    "running": "a step that is not divided further, such as a pipeline's progress()",
}


def phases_text(names: Iterable[str]) -> str:
    return " ".join(f'"{name}" is {_MEANINGS[name]}.' for name in names if name in _MEANINGS)


class StepTimes(msgspec.Struct, kw_only=True):
    """Host times, without the first step, which also sets things up."""

    rank: int
    steps: int
    mean_ms: float
    max_ms: float
    phases_ms: dict[str, float]  # means; a pipeline's own phases are timed at sampled steps


def step_times(record: Record, attempt: int | None = None) -> list[StepTimes]:
    """By rank, of the last attempt unless another is named."""
    number = record.manifest.attempts[-1].number if attempt is None else attempt
    return record.derived(_by_attempt)[number]


def last_step(record: Record, attempt: int) -> int | None:
    known = (event.step for event in record.typed(Steps, attempt) if event.step is not None)
    return max(known, default=None)


def typical_step_ms(record: Record) -> float | None:
    times = step_times(record)
    return statistics.median(rank.mean_ms for rank in times) if times else None


def _by_attempt(record: Record) -> dict[int, list[StepTimes]]:
    return {
        attempt.number: _of_attempt(record, attempt.number) for attempt in record.manifest.attempts
    }


def _of_attempt(record: Record, attempt: int) -> list[StepTimes]:
    windows = collections.defaultdict(list)
    for event in record.typed(Steps, attempt):
        for rank in event.ranks:
            windows[rank].append(event.data)
    named = pipeline_phases(record, attempt)
    times = []
    for rank, own in sorted(windows.items()):
        settled = own[1:] or own
        steps = sum(window.count for window in settled)
        phases: dict[str, float] = collections.defaultdict(float)
        for window in settled:
            for name, spent in window.phases_ms.items():
                phases[name] += spent / steps
        times.append(
            StepTimes(
                rank=rank,
                steps=steps,
                mean_ms=sum(window.total_ms for window in settled) / steps,
                max_ms=max(window.max_ms for window in settled),
                phases_ms=named.get(rank) or dict(phases),
            )
        )
    return times


def pipeline_phases(record: Record, attempt: int) -> dict[int, dict[str, float]]:
    samples = collections.defaultdict(list)
    for event in record.typed(Phases, attempt):
        for rank in event.ranks:
            samples[rank].append(event.data.phases_ms)
    settled = {rank: own[1:] or own for rank, own in samples.items()}
    return {
        rank: {name: sum(s.get(name, 0) for s in own) / len(own) for s in own[:3] for name in s}
        for rank, own in settled.items()
    }
