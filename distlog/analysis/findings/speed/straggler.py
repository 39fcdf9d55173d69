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
from distlog.analysis.timing.stretches import Stretch
from distlog.analysis.wording import count, number
from distlog.events.collectives import COLLECTIVES
from distlog.events.ranks import name_ranks
from distlog.events.timing import COMMUNICATION, DEVICE, HOST

_MIN_STEPS = 6
_MIN_GAP = 0.3  # of the step
_MIN_LOST_MS = 15  # below this, a busy host's scheduling looks the same
_MIN_TOTAL_MS = 1000  # likewise, over the whole of a short job
_MIN_SHARE_OF_STEPS = 0.2  # gradients may be reduced in only some, but a checkpoint is rarer
_MIN_SHARE_OF_DELAYS = 0.75  # where ranks take turns at being late, none is a straggler
_MIN_SIGMAS = 4  # by which a share of looks must differ, to be no chance
_RECENT_LOOKS, _RECENT_STEPS = 400, 16  # the fewest that stand for the last part of a run
_ALIKE_STEPS = 0.8  # with fewer of the furthest rank's steps, a rank counts in another way
Timed = dict[int, tuple[float, float]]  # by step: its length and the wait, in ms


class _Late(NamedTuple):
    rank: int
    lost_ms: float
    step_ms: float
    evidence: str


def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1]
    groups, enqueues = _comparable_groups(record, attempt.number)
    by_rank = record.derived(stretches.by_attempt)[attempt.number]
    timed, sampled = _wait_times(by_rank, enqueues), {} if enqueues else by_rank
    # To wait for a rank that saves or evaluates alone is no fault.
    paused, paused_share = _waits_for_pauses(by_rank)
    ended = record.derived(endings.by_attempt)[-1].ranks.values()
    reached = [ending.state.step or 0 for ending in ended if ending.state]
    late: list[_Late] = []
    # With uneven accumulation, one step's number means another moment on each rank.
    if min(reached, default=0) >= _ALIKE_STEPS * max(reached, default=0):
        for ranks in groups:
            late += _by_times({r: timed[r] for r in ranks if r in timed}, paused)
    step_ms = stretches.step_quantile(_after_startup(by_rank), 0.5)
    if not late and step_ms and paused_share < _MIN_GAP / 3:  # as for waits inside compiled code
        for ranks in groups:
            late += _by_samples({r: sampled[r] for r in ranks if r in sampled}, step_ms)
    steps = max([0, *reached, *(of_rank[-1].last_step or 0 for of_rank in by_rank.values())])
    late = [one for one in late if one.lost_ms * steps >= _MIN_TOTAL_MS]
    if not late:
        return
    ranks, slowest = sorted({one.rank for one in late}), max(late, key=lambda one: one.lost_ms)
    evidence = [slowest.evidence, *_busy_lines(slowest.rank, sampled.get(slowest.rank, []))]
    if hosts := [host for host, there in attempt.hosts.items() if set(there) & set(ranks)]:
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


def _after_startup(by_rank: dict[int, list[Stretch]]) -> list[Stretch]:
    return [one for of_rank in by_rank.values() for one in of_rank if not one.is_startup]


def _waits_for_pauses(by_rank: dict[int, list[Stretch]]) -> tuple[set[int], float]:
    """Returns the steps in which ranks waited for a pause, and their share of the time."""
    timed = _after_startup(by_rank)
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


def _wait_times(by_rank: dict[int, list[Stretch]], enqueues: bool) -> dict[int, Timed]:
    """Adds up the groups: a rank that waits in one is late in the next through no fault of its own.

    Where calls only enqueue, a host that waits for its own device looks late and is not.
    """
    clocks = (DEVICE,) if enqueues else (DEVICE, HOST)
    timed: dict[int, Timed] = collections.defaultdict(dict)
    for rank, of_rank in by_rank.items():
        for waits in (waits for one in of_rank for waits in one.window.waits):
            if waits.clock in clocks:
                timed[rank][waits.step] = waits.step_ms, sum(waits.groups_ms.values())
    return timed


def _usual(values: list[float]) -> float:
    return sorted(values)[len(values) * 3 // 4]  # up to half of the ranks may be late


def _by_times(timed: dict[int, Timed], paused: set[int]) -> list[_Late]:
    """The whole run, then its last part: a rank can turn slow late."""
    if len(timed) < 2:
        return []
    steps = sorted(set.intersection(*(set(of_rank) for of_rank in timed.values())) - paused)
    return _late_in(timed, steps) or _late_in(timed, steps[-max(len(steps) // 4, _RECENT_STEPS) :])


def _late_in(timed: dict[int, Timed], steps: list[int]) -> list[_Late]:
    gaps: dict[int, list[float]] = collections.defaultdict(list)
    total_ms, delayed_steps = 0.0, 0
    for step in steps:
        length = _usual([of_rank[step][0] for of_rank in timed.values()])
        usual = _usual([of_rank[step][1] for of_rank in timed.values()])
        least = max(_MIN_LOST_MS, _MIN_GAP * length)
        late = [rank for rank, of_rank in timed.items() if usual - of_rank[step][1] >= least]
        for rank in late:
            gaps[rank].append(usual - timed[rank][step][1])
        total_ms, delayed_steps = total_ms + length, delayed_steps + bool(late)
    often = max(_MIN_STEPS, _MIN_SHARE_OF_STEPS * len(steps), _MIN_SHARE_OF_DELAYS * delayed_steps)
    return [
        _Late(
            rank,
            sum(delays) / len(steps),
            total_ms / len(steps),
            f"Rank {rank} was late for its collectives in {len(delays):,} of"
            f" {count(len(steps), 'timed step')},"
            f" by {number(sum(delays) / len(delays))} ms on average.",
        )
        for rank, delays in gaps.items()
        if len(delays) >= often
        and sum(delays) >= max(_MIN_GAP * total_ms, _MIN_LOST_MS * len(steps))
    ]


def _by_samples(by_rank: dict[int, list[Stretch]], step_ms: float) -> list[_Late]:
    recent = {rank: _recent(of_rank) for rank, of_rank in by_rank.items()}
    return _seldom_waiting(by_rank, step_ms) or _seldom_waiting(recent, step_ms)


def _recent(of_rank: list[Stretch]) -> list[Stretch]:
    left = max(_looks(of_rank) // 4, _RECENT_LOOKS)
    for place in reversed(range(len(of_rank))):
        left -= of_rank[place].window.looks
        if left <= 0:
            return of_rank[place:]
    return of_rank


def _looks(of_rank: list[Stretch]) -> int:
    """Returns 0 where they are of too few steps to go by."""
    has_enough = sum(one.steps for one in of_rank) >= _MIN_STEPS
    return sum(one.window.looks for one in of_rank) if has_enough else 0


def _seldom_waiting(by_rank: dict[int, list[Stretch]], step_ms: float) -> list[_Late]:
    samples = {rank: looks for rank, of_rank in by_rank.items() if (looks := _looks(of_rank))}
    if len(samples) < 2:
        return []
    waiting = {rank: sum(one.window.waiting_looks for one in by_rank[rank]) for rank in samples}
    shares = {rank: waiting[rank] / looks for rank, looks in samples.items()}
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


def _busy_lines(rank: int, of_rank: list[Stretch]) -> list[str]:
    looks = [look for one in of_rank if not one.is_startup for look in one.window.sampled]
    sites, samples = collections.Counter[str](), sum(look.looks for look in looks)
    for look in looks:
        if look.line and look.told != COMMUNICATION and look.looks > 0:
            sites[look.line] += look.looks
    return [
        f"Rank {rank} was at {site} in {seen / samples:.0%} of {count(samples, 'sample')}."
        for site, seen in sites.most_common(2)
        if seen >= samples / 10
    ]


def _waits_of_peers(record: Record) -> facts.Lack | None:
    """Two ranks that do like work have their waits timed, or sampled, in enough steps."""
    if lack := facts.attached(
        record, "torch.ledger.calls", "torch.ledger.native", "torch.backward"
    ):
        return lack
    attempt = record.manifest.attempts[-1].number
    groups, enqueues = _comparable_groups(record, attempt)
    by_rank = record.derived(stretches.by_attempt)[attempt]
    timed = _wait_times(by_rank, enqueues)
    known = {rank for rank, steps in timed.items() if len(steps) >= _MIN_STEPS}
    if not enqueues:
        known |= {rank for rank, of_rank in by_rank.items() if _looks(of_rank)}
    return facts.require(
        any(len(known.intersection(ranks)) > 1 for ranks in groups),
        f"no two ranks that do like work had their waits timed for {_MIN_STEPS} steps",
    )


CHECK = Check(Stage.SPEED, find, {"straggler": (facts.several_ranks, _waits_of_peers)})
