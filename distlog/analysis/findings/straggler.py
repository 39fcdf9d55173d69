"""straggler: the rank that the others wait for. All ranks have the same step time."""

import collections
import math
from collections.abc import Iterator

from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.steps import typical_step_ms
from distlog.analysis.wording import number
from distlog.events.job import Waits
from distlog.events.ranks import name_ranks

_MIN_STEPS = 6
_MIN_GAP = 0.3  # of the step
_MIN_LOST_MS = 15  # below this, a busy host's scheduling looks the same
_MIN_SIGMAS = 4


def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1].number
    windows: dict[int, list[Waits]] = collections.defaultdict(list)
    for event in record.typed(Waits, attempt):
        for rank in event.ranks:
            windows[rank].append(event.data)
    step_ms = typical_step_ms(record)
    if len(windows) < 2 or not step_ms:
        return
    # The whole run, then its last part: a rank can turn slow late.
    recent = {rank: own[-max(len(own) // 4, 2) :] for rank, own in windows.items()}
    if finding := _judge(windows, step_ms) or _judge(recent, step_ms):
        finding.attempt = attempt
        hosts = record.manifest.attempts[-1].hosts
        if where := [host for host, ranks in hosts.items() if set(ranks) & set(finding.ranks)]:
            finding.evidence.append(f"Host: {', '.join(where[:8])}.")
        yield finding


def _judge(windows: dict[int, list[Waits]], step_ms: float) -> Finding | None:
    samples = {
        rank: sum(window.samples for window in own)
        for rank, own in windows.items()
        if sum(window.steps for window in own) >= _MIN_STEPS
    }
    if len(samples) < 2:
        return None
    shares = {rank: sum(w.waiting for w in windows[rank]) / n for rank, n in samples.items()}
    usual = sorted(shares.values())[len(shares) * 3 // 4]  # up to half of them may be late

    def is_late(rank: int) -> bool:
        gap, pooled = usual - shares[rank], (usual + shares[rank]) / 2
        noise = math.sqrt(2 * pooled * (1 - pooled) / samples[rank])
        return gap >= max(_MIN_GAP, _MIN_SIGMAS * noise) and gap * step_ms >= _MIN_LOST_MS

    late = sorted(filter(is_late, shares))
    if not late:
        return None
    slowest = min(late, key=shares.__getitem__)
    sites: collections.Counter[str] = collections.Counter()
    for window in windows[slowest]:
        sites.update(window.busy_at)
    lost_ms = (usual - shares[slowest]) * step_ms
    return Finding(
        code="straggler",
        severity=WARNING,
        ranks=late,
        summary=f"the other ranks wait for {name_ranks(late)}, about {number(lost_ms)} ms of each"
        f" {number(step_ms)} ms step.",
        evidence=[
            f"Rank {slowest} was waiting in a collective in {shares[slowest]:.0%} of"
            f" {samples[slowest]} samples, the others in {usual:.0%}.",
            *(
                f"Rank {slowest} was at {site} in {seen / samples[slowest]:.0%} of them."
                for site, seen in sites.most_common(2)
                if seen >= samples[slowest] / 10
            ),
        ],
        advice="See why that code is slower on this rank: its data, its shards or its host.",
    )


CHECK = Check(
    Stage.SPEED,
    find,
    {"straggler": ("process.watchdog", "torch.process_group", "torch.collectives")},
)
