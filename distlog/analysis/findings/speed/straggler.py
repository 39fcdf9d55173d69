"""straggler: the rank that the others wait for. All ranks have the same step time."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.collectives import history, reading
from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.failures import endings
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches
from distlog.analysis.training.steps import last_step, typical_step_ms
from distlog.analysis.wording import count, number
from distlog.events.collectives import COLLECTIVES, WaitTimes
from distlog.events.job import Waits
from distlog.events.ranks import name_ranks

_MIN_STEPS = 6
_MIN_GAP = 0.3  # of the step
_MIN_LOST_MS = 15  # below this, a busy host's scheduling looks the same
_MIN_TOTAL_MS = 1000  # likewise, over the whole of a short job
_MIN_SHARE_OF_STEPS = 0.2  # gradients may be reduced in only some, but a checkpoint is rarer
_MIN_SHARE_OF_DELAYS = 0.75  # where ranks take turns at being late, none is a straggler
_MIN_SIGMAS = 4
_ALIKE_STEPS = 0.8
Timed = dict[int, tuple[float, float]]  # by step: its length and the wait, in ms


class _Late(NamedTuple):
    rank: int
    lost_ms: float
    step_ms: float
    evidence: str


def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1]
    groups, enqueues = _comparable_groups(record, attempt.number)
    # Where calls only enqueue, a host that waits for its own device looks late and is not.
    timed = _wait_times(record, attempt.number, "device" if enqueues else "host")
    windows = {} if enqueues else _samples(record, attempt.number)
    # To wait for a rank that saves or evaluates alone is no fault.
    paused, paused_share = _waits_for_pauses(record, attempt.number)
    ended = record.derived(endings.by_attempt)[-1].ranks.values()
    reached = [ending.state.step or 0 for ending in ended if ending.state]
    late: list[_Late] = []
    # With uneven accumulation, one step's number means another moment on each rank.
    if min(reached, default=0) >= _ALIKE_STEPS * max(reached, default=0):
        for ranks in groups:
            late += _by_times({r: timed[r] for r in ranks if r in timed}, paused)
    step_ms = typical_step_ms(record)
    if not late and step_ms and paused_share < _MIN_GAP / 3:  # as for waits inside compiled code
        for ranks in groups:
            late += _by_samples({r: windows[r] for r in ranks if r in windows}, step_ms)
    steps = max([*reached, last_step(record, attempt.number) or 0])
    late = [one for one in late if one.lost_ms * steps >= _MIN_TOTAL_MS]
    if not late:
        return
    ranks, slowest = sorted({one.rank for one in late}), max(late, key=lambda one: one.lost_ms)
    evidence = [slowest.evidence, *_busy_lines(slowest.rank, windows.get(slowest.rank, []))]
    if hosts := [host for host, own in attempt.hosts.items() if set(own) & set(ranks)]:
        evidence.append(f"Host: {', '.join(hosts[:8])}.")
    yield Finding(
        code="straggler",
        severity=WARNING,
        ranks=ranks,
        attempt=attempt.number,
        summary=f"the other ranks wait for {name_ranks(ranks)}, about {number(slowest.lost_ms)} ms"
        f" of each {number(slowest.step_ms)} ms step.",
        evidence=evidence,
        advice="See why that rank is slower: its data, its shards, its device or its host.",
    )


def _waits_for_pauses(record: Record, attempt: int) -> tuple[set[int], float]:
    """The steps in which ranks waited for one, and their share of the time."""
    ranks = record.derived(stretches.by_attempt)[attempt].values()
    timed = [one for own in ranks for one in own if not one.is_startup]
    waits = [one for one in timed if one.waits_for_pause]
    steps = {step for one in waits for step in range(one.first_step, one.first_step + one.steps)}
    return steps, sum(one.stepping_ms for one in waits) / (sum(s.total_ms for s in timed) or 1)


def _comparable_groups(record: Record, attempt: int) -> tuple[list[list[int]], bool]:
    """The groups whose ranks do like work, and whether any of them only enqueues its calls."""
    ledgers = record.derived(reading.ledgers_of)[attempt]
    if not ledgers.groups:
        return [list(range(record.manifest.attempts[-1].world_size))], False
    # Ranks that send to each other are the stages of a pipeline, and rightly differ.
    stages = [set(group.ranks) for group in ledgers.groups if group.is_pair]
    busy = [group for group in ledgers.groups if _is_part_of_steps(group, ledgers)]
    alike = [g.ranks for g in busy if not any(pair.issubset(g.ranks) for pair in stages)]
    return alike, any(group.enqueues for group in busy)


def _is_part_of_steps(group: GroupCalls, ledgers: Ledgers) -> bool:
    if group.event.holds != COLLECTIVES or not any(group.issued.values()):
        return False
    share = history.share_of_steps(group, ledgers)
    return share is None or share >= _MIN_SHARE_OF_STEPS


def _wait_times(record: Record, attempt: int, clock: str) -> dict[int, Timed]:
    timed: dict[int, Timed] = collections.defaultdict(dict)
    for event in record.typed(WaitTimes, attempt):
        for rank in event.ranks if event.data.clock == clock else ():
            timed[rank] |= {step: (length, waited) for step, length, waited in event.data.steps}
    return timed


def _samples(record: Record, attempt: int) -> dict[int, list[Waits]]:
    windows: dict[int, list[Waits]] = collections.defaultdict(list)
    for event in record.typed(Waits, attempt):
        for rank in event.ranks:
            windows[rank].append(event.data)
    return windows


def _usual(values: list[float]) -> float:
    return sorted(values)[len(values) * 3 // 4]  # up to half of the ranks may be late


def _by_times(timed: dict[int, Timed], paused: set[int]) -> list[_Late]:
    """The whole run, then its last part: a rank can turn slow late."""
    if len(timed) < 2:
        return []
    steps = sorted(set.intersection(*(set(own) for own in timed.values())) - paused)
    return _late_in(timed, steps) or _late_in(timed, steps[-max(len(steps) // 4, 16) :])


def _late_in(timed: dict[int, Timed], steps: list[int]) -> list[_Late]:
    gaps: dict[int, list[float]] = collections.defaultdict(list)
    total_ms, delayed_steps = 0.0, 0
    for step in steps:
        length = _usual([own[step][0] for own in timed.values()])
        usual = _usual([own[step][1] for own in timed.values()])
        least = max(_MIN_LOST_MS, _MIN_GAP * length)
        late = [rank for rank, own in timed.items() if usual - own[step][1] >= least]
        for rank in late:
            gaps[rank].append(usual - timed[rank][step][1])
        total_ms, delayed_steps = total_ms + length, delayed_steps + bool(late)
    often = max(_MIN_STEPS, _MIN_SHARE_OF_STEPS * len(steps), _MIN_SHARE_OF_DELAYS * delayed_steps)
    return [
        _Late(
            rank,
            sum(own) / len(steps),
            total_ms / len(steps),
            f"Rank {rank} was late for its collectives in {len(own):,} of"
            f" {count(len(steps), 'timed step')}, by {number(sum(own) / len(own))} ms on average.",
        )
        for rank, own in gaps.items()
        if len(own) >= often and sum(own) >= max(_MIN_GAP * total_ms, _MIN_LOST_MS * len(steps))
    ]


def _by_samples(windows: dict[int, list[Waits]], step_ms: float) -> list[_Late]:
    recent = {rank: own[-max(len(own) // 4, 2) :] for rank, own in windows.items()}
    return _seldom_waiting(windows, step_ms) or _seldom_waiting(recent, step_ms)


def _seldom_waiting(windows: dict[int, list[Waits]], step_ms: float) -> list[_Late]:
    samples = {
        rank: sum(window.samples for window in own)
        for rank, own in windows.items()
        if sum(window.steps for window in own) >= _MIN_STEPS
    }
    if len(samples) < 2:
        return []
    shares = {rank: sum(w.waiting for w in windows[rank]) / n for rank, n in samples.items()}
    usual = _usual(list(shares.values()))

    def is_late(rank: int) -> bool:
        gap, pooled = usual - shares[rank], (usual + shares[rank]) / 2
        noise = math.sqrt(2 * pooled * (1 - pooled) / samples[rank])
        return gap >= max(_MIN_GAP, _MIN_SIGMAS * noise) and gap * step_ms >= _MIN_LOST_MS

    return [
        _Late(
            rank,
            (usual - shares[rank]) * step_ms,
            step_ms,
            f"Rank {rank} was waiting in a collective in {shares[rank]:.0%} of {samples[rank]}"
            f" samples, the others in {usual:.0%}.",
        )
        for rank in filter(is_late, shares)
    ]


def _busy_lines(rank: int, windows: list[Waits]) -> list[str]:
    sites, samples = collections.Counter[str](), sum(window.samples for window in windows)
    for window in windows:
        sites.update(window.busy_at)
    return [
        f"Rank {rank} was at {site} in {seen / samples:.0%} of {count(samples, 'sample')}."
        for site, seen in sites.most_common(2)
        if seen >= samples / 10
    ]


def _waits_of_peers(record: Record) -> facts.Lack | None:
    """Two ranks that do like work have their waits timed, or sampled, in enough steps."""
    if lack := facts.attached(record, "torch.ledger.calls", "torch.ledger.native"):
        return lack
    attempt = record.manifest.attempts[-1].number
    groups, enqueues = _comparable_groups(record, attempt)
    timed = _wait_times(record, attempt, "device" if enqueues else "host")
    windows = {} if enqueues else _samples(record, attempt)
    known = {rank for rank, steps in timed.items() if len(steps) >= _MIN_STEPS}
    known |= {r for r, sampled in windows.items() if sum(w.steps for w in sampled) >= _MIN_STEPS}
    return facts.require(
        any(len(known.intersection(ranks)) > 1 for ranks in groups),
        f"no two ranks that do like work had their waits timed for {_MIN_STEPS} steps",
    )


CHECK = Check(Stage.SPEED, find, {"straggler": (facts.several_ranks, _waits_of_peers)})
