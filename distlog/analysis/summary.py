"""A run at a glance."""

import collections
from typing import Any

import msgspec

from distlog.analysis import endings
from distlog.analysis.record import Record
from distlog.events.job import Model, Steps, Unavailable
from distlog.events.measured import Phases
from distlog.events.training import Itep, Pipeline


class StepTimes(msgspec.Struct, kw_only=True):
    """Host times, without the first step, which also sets things up."""

    rank: int
    steps: int
    mean_ms: float
    max_ms: float
    phases_ms: dict[str, float]  # means; a pipeline's own phases are timed at sampled steps


class Summary(msgspec.Struct, kw_only=True):
    id: str
    name: str
    path: str
    status: str  # succeeded, failed, stopped, running or unknown
    started: float
    duration_seconds: float
    command: list[str]
    versions: dict[str, str]
    world_size: int
    hosts: dict[str, list[int]]
    attempts: int
    exit_codes: dict[int, int | None]  # of the last attempt, by rank
    complete: bool
    missing_ranks: list[int]
    partial_ranks: list[int]
    events: int
    dropped_events: int
    steps: int
    models: list[str]
    pipelines: list[dict[str, Any]]
    itep: list[dict[str, Any]]
    unavailable_hooks: dict[str, str]


def summarise(record: Record) -> Summary:
    manifest, ended = record.manifest, record.derived(endings.by_attempt)
    last = manifest.attempts[-1]
    reached = [ending.state.step for ending in ended[-1].ranks.values() if ending.state]
    reached += [event.step for event in record.typed(Steps, last.number)]
    return Summary(
        id=manifest.id,
        name=manifest.name,
        path=str(record.path),
        status=endings.status(record),
        started=manifest.created,
        duration_seconds=max((manifest.last_time or 0) - manifest.created, 0),
        command=manifest.command,
        versions=manifest.versions,
        world_size=last.world_size,
        hosts=last.hosts,
        attempts=len(manifest.attempts),
        exit_codes=dict(sorted(last.exit_codes.items())),
        complete=manifest.complete,
        missing_ranks=sorted({r for attempt in manifest.attempts for r in attempt.missing_ranks}),
        partial_ranks=sorted({r for attempt in manifest.attempts for r in attempt.partial_ranks}),
        events=manifest.events,
        dropped_events=sum(writer.dropped for writer in manifest.writers),
        steps=1 + max((step for step in reached if step is not None), default=-1),
        models=list({f"{e.data.name} in {e.data.wrapper}": 0 for e in record.typed(Model)}),
        pipelines=_distinct(
            {"name": e.data.name, "arguments": e.data.arguments} for e in record.typed(Pipeline)
        ),
        itep=_distinct(msgspec.to_builtins(event.data) for event in record.typed(Itep)),
        unavailable_hooks={e.data.hook: e.data.reason for e in record.typed(Unavailable)},
    )


def _distinct(items: Any) -> list[dict[str, Any]]:
    return list({msgspec.json.encode(item): item for item in items}.values())


def step_times(record: Record, attempt: int | None = None) -> list[StepTimes]:
    windows = collections.defaultdict(list)
    wanted = record.manifest.attempts[-1].number if attempt is None else attempt
    for event in record.typed(Steps, wanted):
        for rank in event.ranks:
            windows[rank].append(event.data)
    named = _pipeline_phases(record, wanted)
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


def _pipeline_phases(record: Record, attempt: int) -> dict[int, dict[str, float]]:
    samples = collections.defaultdict(list)
    for event in record.typed(Phases, attempt):
        for rank in event.ranks:
            samples[rank].append(event.data.phases_ms)
    settled = {rank: own[1:] or own for rank, own in samples.items()}
    return {
        rank: {name: sum(s.get(name, 0) for s in own) / len(own) for s in own[:3] for name in s}
        for rank, own in settled.items()
    }
