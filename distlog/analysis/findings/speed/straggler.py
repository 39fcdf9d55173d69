"""straggler: the rank that the others wait for. All ranks have the same step time."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.collectives import history, reading
from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.failures import endings
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.findings.speed import busy_host
from distlog.analysis.findings.speed.throttling import with_gpu_cause
from distlog.analysis.record import Record
from distlog.analysis.timing import lost_time, stretches, waits
from distlog.analysis.timing.times import TIMES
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
_RECENT_LOOKS = 400  # the fewest that stand for the last part of a run
# The kernel does not say whether a peer waited for its CPU while it worked or while it waited.
_CPU_WAIT_IN_WORK = 0.5


class _Looks(NamedTuple):
    """Samples of a rank's stack. There are none if they are of too few steps to go by."""

    total: int
    waiting: int


class _RankTimes(NamedTuple):
    looks: _Looks
    recent_looks: _Looks
    last_step: int
    after_startup_ms: float
    # To wait for a rank that saves or evaluates alone is no fault.
    paused_steps: list[int]
    paused_ms: float
    cpu_wait_ms: float  # in a step, of the whole run or of its last part, whichever is more


class _Late(NamedTuple):
    rank: int
    lost_ms: float
    step_ms: float
    evidence: str
    cpu_wait_ms: float  # in a step
    usual_cpu_wait_ms: float

    @property
    def is_short_of_cpu(self) -> bool:
        """Says whether the rank would not be late enough to name, had it always had a CPU."""
        left_ms = self.lost_ms - self.cpu_wait_ms + _CPU_WAIT_IN_WORK * self.usual_cpu_wait_ms
        return left_ms < max(_MIN_LOST_MS, _MIN_GAP * (self.step_ms - self.cpu_wait_ms))


@busy_host.unknown_if_busy
def find(record: Record) -> Iterator[Finding]:
    attempt = record.manifest.attempts[-1]
    groups, enqueues = _comparable_groups(record, attempt.number)
    times = record.derived(_times_by_rank)
    ended = record.derived(endings.by_attempt)[-1].ranks.values()
    reached = [ending.state.step or 0 for ending in ended if ending.state]
    late: list[_Late] = []
    if lost_time.count_alike(min(reached, default=0), max(reached, default=0)):
        paused = {step for one in times.values() for step in one.paused_steps}
        clocks, least = _clocks(enqueues), (_MIN_LOST_MS, _MIN_GAP)
        late = _by_times(waits.delays(record, attempt.number, clocks, groups, paused, *least))
    paused_share = sum(one.paused_ms for one in times.values()) / (
        sum(one.after_startup_ms for one in times.values()) or 1
    )
    # Waits inside compiled code are not timed.
    if not late and paused_share < _MIN_GAP / 3 and not enqueues:
        peers = [{r: times[r] for r in ranks if r in times} for ranks in groups]
        # The step's length takes reading every rank, and matters only if one seldom waits.
        if any(_by_samples(group, math.inf) for group in peers):
            step_ms = _median_step_ms(record, attempt.number)
            late = [one for group in peers for one in _by_samples(group, step_ms)]
    steps = max([0, *reached, *(one.last_step for one in times.values())])
    late = [one for one in late if one.lost_ms * steps >= _MIN_TOTAL_MS]
    if any(one.is_short_of_cpu for one in late):
        yield from busy_host.notes(record)
    if not (late := [one for one in late if not one.is_short_of_cpu]):
        return
    ranks, slowest = sorted({one.rank for one in late}), max(late, key=lambda one: one.lost_ms)
    evidence = [slowest.evidence]
    if not enqueues:
        evidence += _busy_lines(record, attempt.number, slowest.rank)
    if hosts := [host for host, there in attempt.hosts.items() if set(there) & set(ranks)]:
        evidence.append(f"Host: {', '.join(hosts[:8])}.")
    finding = Finding(
        code="straggler",
        severity=WARNING,
        ranks=ranks,
        attempt=attempt.number,
        summary=f"the other ranks wait for {name_ranks(ranks)}, about {number(slowest.lost_ms)} ms"
        f" of each {number(slowest.step_ms)} ms step.",
        evidence=evidence,
        advice="Check the slow rank's data, shards, device and host.",
    )
    yield with_gpu_cause(finding, record)


def _times_by_rank(record: Record) -> dict[int, _RankTimes]:
    query = f"""
        SELECT rank, [sum(steps), sum(looks), sum(waiting_looks)],
            [sum(steps * recent), sum(looks * recent), sum(waiting_looks * recent)],
            coalesce(last(step ORDER BY place), 0), sum(if(is_startup, 0, total_ms)),
            coalesce(flatten(list(range(first_step, first_step + steps)) FILTER (is_paused)), []),
            sum(if(is_paused, stepping_ms, 0)),
            coalesce(greatest(
                sum(cpu_wait_ms) FILTER (is_steady) / sum(steps) FILTER (is_steady),
                sum(cpu_wait_ms * recent) FILTER (is_steady)
                    / nullif(sum(steps * recent) FILTER (is_steady), 0)), 0)
        FROM (
            SELECT *, waits_for_pause AND NOT is_startup AS is_paused,
                (sum(looks) OVER (whole ORDER BY place DESC) - looks
                    < greatest(sum(looks) OVER whole // 4, {_RECENT_LOOKS}))::INTEGER AS recent
            FROM times WHERE attempt = {record.manifest.attempts[-1].number}
            WINDOW whole AS (PARTITION BY rank)
        ) GROUP BY rank"""
    return {
        rank: _RankTimes(_looks(*whole), _looks(*recent), *rest)
        for rank, whole, recent, *rest in record.select(TIMES, query)
    }


def _looks(steps: int, total: int, waiting: int) -> _Looks:
    return _Looks(total, waiting) if steps >= _MIN_STEPS else _Looks(0, 0)


def _median_step_ms(record: Record, attempt: int) -> float:
    ranks = stretches.read(record, attempt, "NOT is_startup")
    return stretches.step_quantile([stretches.joined(timed) for _, timed in ranks], 0.5) or 0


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


def _clocks(enqueues: bool) -> list[str]:
    """Where calls only enqueue, a host that waits for its own device looks late and is not."""
    return [DEVICE] if enqueues else [DEVICE, HOST]


def _by_times(delays: list[waits.Delays]) -> list[_Late]:
    """The whole run counts first, and then its last part: a rank can turn slow late."""
    lasting = list(filter(_is_lasting, delays))
    late_throughout = {one.peers for one in lasting if not one.is_recent}
    return [
        _Late(
            one.rank,
            one.late_ms / one.steps,
            one.total_ms / one.steps,
            f"Rank {one.rank} was late for its collectives in {one.late_steps:,} of"
            f" {count(one.steps, 'timed step')},"
            f" by {number(one.late_ms / one.late_steps)} ms on average.",
            one.cpu_wait_ms / one.steps,
            one.usual_cpu_wait_ms / one.steps,
        )
        for one in lasting
        if not (one.is_recent and one.peers in late_throughout)
    ]


def _is_lasting(delays: waits.Delays) -> bool:
    steps, delayed = delays.steps, delays.delayed_steps
    often = max(_MIN_STEPS, _MIN_SHARE_OF_STEPS * steps, _MIN_SHARE_OF_DELAYS * delayed)
    much_ms = max(_MIN_GAP * delays.total_ms, _MIN_LOST_MS * steps)
    return delays.late_steps >= often and delays.late_ms >= much_ms


def _by_samples(times: dict[int, _RankTimes], step_ms: float) -> list[_Late]:
    whole = {rank: one.looks for rank, one in times.items()}
    recent = {rank: one.recent_looks for rank, one in times.items()}
    cpu_wait_ms = {rank: one.cpu_wait_ms for rank, one in times.items()}
    late = _seldom_waiting(whole, step_ms, cpu_wait_ms)
    return late or _seldom_waiting(recent, step_ms, cpu_wait_ms)


def _seldom_waiting(
    by_rank: dict[int, _Looks], step_ms: float, cpu_wait_ms: dict[int, float]
) -> list[_Late]:
    samples = {rank: looks.total for rank, looks in by_rank.items() if looks.total}
    if len(samples) < 2:
        return []
    shares = {rank: by_rank[rank].waiting / total for rank, total in samples.items()}
    usual = sorted(shares.values())[len(shares) * 3 // 4]  # up to half of the ranks may be late
    usual_cpu_wait_ms = statistics.median_low(cpu_wait_ms.values())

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
            cpu_wait_ms[rank],
            usual_cpu_wait_ms,
        )
        for rank in filter(is_late, shares)
    ]


def _busy_lines(record: Record, attempt: int, rank: int) -> list[str]:
    query = f"""
        SELECT s.line, sum(if(s.told != {COMMUNICATION}, s.looks, 0)) AS seen,
            sum(sum(s.looks)) OVER () AS samples
        FROM (SELECT unnest(sampled) AS s FROM times
            WHERE attempt = {attempt} AND rank = {rank} AND NOT is_startup)
        GROUP BY s.line QUALIFY s.line != '' AND seen > 0 AND seen >= samples / 10
        ORDER BY seen DESC, s.line LIMIT 2"""
    return [
        f"Rank {rank} was at {site} in {seen / samples:.0%} of {count(samples, 'sample')}."
        for site, seen, samples in record.select(TIMES, query)
    ]


def _waits_of_peers(record: Record) -> facts.Lack | None:
    """Two ranks that do like work have their waits timed, or sampled, in enough steps."""
    if lack := facts.attached(
        record, "torch.ledger.calls", "torch.ledger.native", "torch.backward"
    ):
        return lack
    attempt = record.manifest.attempts[-1].number
    groups, enqueues = _comparable_groups(record, attempt)
    timed = waits.timed_steps(record, attempt, _clocks(enqueues))
    known = {rank for rank, steps in timed.items() if steps >= _MIN_STEPS}
    if not enqueues:
        known |= {rank for rank, one in record.derived(_times_by_rank).items() if one.looks.total}
    return facts.require(
        any(len(known.intersection(ranks)) > 1 for ranks in groups),
        f"no two ranks that do the same work had their waits timed for {_MIN_STEPS} steps",
    )


def _compared(record: Record) -> str:
    attempt = record.manifest.attempts[-1].number
    timed = waits.timed_steps(record, attempt, [DEVICE, HOST])
    ranks, steps = len(timed), max(timed.values(), default=0)
    where = count(steps, "timed step")
    if steps < _MIN_STEPS:
        looks = [one.looks.total for one in record.derived(_times_by_rank).values()]
        ranks, where = len(looks), f"{count(max(looks, default=0), 'sample')} of their stacks"
    return f"none of {count(ranks, 'rank')} kept its peers waiting, in {where}"


CHECK = Check(
    Stage.SPEED,
    find,
    {"straggler": Scope((facts.several_ranks, _waits_of_peers), _compared)},
)
