"""A job as it is now: what `distlog top` shows. It reads only the ends of long spools."""

import time
from pathlib import Path

import msgspec

from distlog.analysis.failures import endings
from distlog.analysis.findings import examine
from distlog.analysis.findings.check import Stage
from distlog.analysis.findings.finding import NOTE, Finding
from distlog.analysis.hardware import figures
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.timing import memory, split, stretches
from distlog.analysis.timing.stretches import Stretch
from distlog.analysis.training.metrics import Spread, across_ranks, losses
from distlog.events.job import End
from distlog.events.metrics import LOSS
from distlog.events.timing import MemoryPoint
from distlog.merge.excerpt import Extent

_RECENT_SECONDS, _LOSS_POINTS = 10, 30
_PAUSE_FOR_A_CPU_SECOND = 10  # so that the checks take a tenth of a core at most


class RankNow(msgspec.Struct, kw_only=True):
    rank: int
    host: str
    step: int | None
    idle_seconds: float  # since it last made progress
    step_ms: dict[str, float]  # the mean of its recent steps
    memory: MemoryPoint | None


class Now(msgspec.Struct, kw_only=True):
    name: str
    status: str
    has_ended: bool  # and no attempt follows
    attempt: int
    seconds: float
    age_seconds: float | None  # of the newest step times
    median_step_ms: float | None
    samples_per_second: float | None
    loss: list[Spread]
    ranks: list[RankNow]
    gpus: list[figures.GpuFigures]
    findings: list[Finding]


class LatestFindings:
    """The checks of a large job take longer than its figures, so not every refresh runs them."""

    def __init__(self) -> None:
        self._found: list[Finding] = []
        self._situation: object = None
        self._due = 0.0

    def of(self, record: Record, situation: object) -> list[Finding]:
        """Runs the checks if they are due, or if the `situation` is new."""
        if situation != self._situation or time.monotonic() > self._due:
            began = time.process_time()
            found = examine(record, Stage.SLOWDOWN).findings  # an excerpt is always incomplete
            self._found = [f for f in found if f.severity != NOTE and f.code != "incomplete"]
            self._due = time.monotonic() + (time.process_time() - began) * _PAUSE_FOR_A_CPU_SECOND
            self._situation = situation
        return self._found


def now(run: Path, findings: LatestFindings) -> Now:
    record = Record(run, Extent.ENDS)
    outcome, status = record.derived(endings.by_attempt)[-1], endings.status(record)
    attempt = outcome.attempt.number
    timed, points = dict(stretches.read(record, attempt)), memory.latest(record, attempt)
    steady = {rank: [one for one in of_rank if one.is_steady] for rank, of_rank in timed.items()}
    recent = {rank: _recent(of_rank) for rank, of_rank in steady.items() if of_rank}
    ranks = []
    for rank, ending in outcome.ranks.items():
        seen = ending.snapshot
        step = ending.state.step if ending.state else None
        if not ending.state and rank in timed:
            step = timed[rank][-1].last_step
        idle_seconds = ending.stall.idle_seconds if ending.stall else 0
        ranks.append(
            RankNow(
                rank=rank,
                host=ending.host,
                step=step,
                idle_seconds=seen.paused_seconds if seen else idle_seconds,
                step_ms=split.mean_step([recent[rank]]) if rank in recent else {},
                memory=points.get(rank),
            )
        )
    rates = {rank: split.sample_rate([one]) for rank, one in recent.items()}
    newest = max((one.end for one in recent.values()), default=None)
    end = time.time() if status == "running" else record.manifest.last_time or 0
    curves = across_ranks(record, _LOSS_POINTS, f"source = '{LOSS}'")
    loss = next((curves[metric.name, attempt] for metric in losses(record, attempt)), [])
    stalled = frozenset(rank for rank, ending in outcome.ranks.items() if ending.stall)
    # A victim's end may arrive before that of the rank at fault.
    ended = frozenset(rank for rank, e in outcome.ranks.items() if e.exit or e.failure)
    has_ended = bool(record.typed(End)) or status == "succeeded"
    return Now(
        name=record.manifest.name,
        status=status,
        has_ended=has_ended,
        attempt=attempt,
        seconds=max(end - record.manifest.created, 0),
        age_seconds=newest and max(end - newest, 0),
        median_step_ms=stretches.step_quantile(recent.values(), 0.5),
        samples_per_second=axes.of_last_attempt(record).samples(rates),
        loss=loss,
        ranks=ranks,
        gpus=figures.latest(record, attempt),
        findings=findings.of(record, (attempt, status, stalled, ended, has_ended)),
    )


def _recent(steady: list[Stretch]) -> Stretch:
    return stretches.joined([s for s in steady if s.end > steady[-1].end - _RECENT_SECONDS])
