"""A run at a glance."""

from typing import Any

import msgspec

from distlog.analysis.failures import endings
from distlog.analysis.integrations import IntegrationState, hot_core, integrations
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.training.steps import last_step
from distlog.events.job import Model, Unavailable
from distlog.events.training import Itep, Pipeline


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
    slurm_job_id: str | None
    slurm_nodes: str | None  # of the last attempt
    attempts: int
    exit_codes: dict[int, int | None]  # of the last attempt, by rank
    complete: bool
    missing_ranks: list[int]
    partial_ranks: list[int]
    events: int
    dropped_events: int
    steps: int
    models: list[str]
    layout: dict[str, int] | None  # the size of each axis, in the last attempt
    parameters: int | None
    pipelines: list[dict[str, Any]]
    itep: list[dict[str, Any]]
    unavailable_hooks: dict[str, str]
    integrations: list[IntegrationState]
    hot_core: str | None


def summarise(record: Record) -> Summary:
    manifest, ended = record.manifest, record.derived(endings.by_attempt)
    last = manifest.attempts[-1]
    reached = [ending.state.step for ending in ended[-1].ranks.values() if ending.state]
    reached.append(last_step(record, last.number))
    job = ended[-1].slurm
    # A rank that is killed may have recorded nothing for long, but its watchdog has written.
    seen = [e.state.snapshot for e in ended[-1].ranks.values() if e.state and not e.exit]
    until = max([manifest.last_time or 0, *(snapshot.us / 1e6 for snapshot in seen if snapshot)])
    return Summary(
        id=manifest.id,
        name=manifest.name,
        path=str(record.path),
        status=endings.status(record),
        started=manifest.created,
        duration_seconds=max(until - manifest.created, 0),
        command=manifest.command,
        versions=manifest.versions,
        world_size=last.world_size,
        hosts=last.hosts,
        slurm_job_id=job.id if job else None,
        slurm_nodes=job.nodes if job else None,
        attempts=len(manifest.attempts),
        exit_codes=dict(sorted(last.exit_codes.items())),
        complete=manifest.complete,
        missing_ranks=sorted({r for attempt in manifest.attempts for r in attempt.missing_ranks}),
        partial_ranks=sorted({r for attempt in manifest.attempts for r in attempt.partial_ranks}),
        events=manifest.events,
        dropped_events=sum(writer.dropped for writer in manifest.writers),
        steps=1 + max((step for step in reached if step is not None), default=-1),
        models=list(dict.fromkeys(event.data.text for event in record.typed(Model))),
        layout=axes.of_last_attempt(record).sizes or None,
        parameters=axes.of_last_attempt(record).parameters,
        pipelines=_distinct(
            {"name": e.data.name, "arguments": e.data.arguments} for e in record.typed(Pipeline)
        ),
        itep=_distinct(msgspec.to_builtins(event.data) for event in record.typed(Itep)),
        unavailable_hooks={e.data.hook: e.data.reason for e in record.typed(Unavailable)},
        integrations=record.derived(integrations),
        hot_core=hot_core(record),
    )


def _distinct(items: Any) -> list[dict[str, Any]]:
    return list({msgspec.json.encode(item): item for item in items}.values())
