"""hang: ranks wait in a collective for ranks that have not issued it."""

import collections
import math
from collections.abc import Iterator

from distlog.analysis.collectives import reading, waits
from distlog.analysis.collectives.ledgers import Ledgers
from distlog.analysis.collectives.reading import Difference
from distlog.analysis.failures import positions as standing
from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.exceptions import headline, peer_trouble
from distlog.analysis.failures.positions import SILENT_SECONDS, Position, describe, of_stall
from distlog.analysis.failures.stack_text import stack_text
from distlog.analysis.findings.failed import hang_blame
from distlog.analysis.findings.failed.hang_blame import Blame
from distlog.analysis.findings.finding import ERROR, NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches
from distlog.analysis.wording import at_step, duration
from distlog.events.job import Failure, Resumed, Stall
from distlog.events.ranks import name_ranks

_PAUSE_AT_STOP_SECONDS = 3  # at a SIGTERM, a shorter pause is just a step
_FROZEN_AT_STOP_SECONDS = 30  # pickling a large checkpoint can hold the GIL for less
_SHOWN_GROUPS = 6


def while_stalled(
    stalls: dict[int, Stall],
    world_size: int,
    raised: dict[int, Failure],
    ledgers: Ledgers,
    difference: Difference | None,
) -> Finding:
    """`raised` holds the exceptions from which ranks have not recovered."""
    positions = {rank: of_stall(stall) for rank, stall in stalls.items()}
    positions = hang_blame.with_transfers(positions, ledgers)
    unseen = sorted(set(range(world_size)) - stalls.keys())
    finding = _finding(positions, hang_blame.find(positions, unseen, ledgers, difference, {}))
    finding.severity = WARNING  # it may yet turn out to be a pause
    finding.evidence[:0] = _raised_before(raised)
    return finding


def _raised_before(raised: dict[int, Failure]) -> list[str]:
    causes = {rank: failure for rank, failure in raised.items() if not peer_trouble(failure)}
    return [f"Before the hang, rank {r} raised {headline(causes[r])}" for r in sorted(causes)[:1]]


def last_stacks(outcome: Outcome) -> list[str]:
    groups = collections.defaultdict(list)
    for rank, position in standing.at_the_end(outcome).items():
        groups[position.stack].append(rank)
    return [
        stack_text(f"The last stack of {name_ranks(ranks)}:", list(stack))
        for stack, ranks in sorted(groups.items(), key=lambda group: -len(group[1]))[:_SHOWN_GROUPS]
        if stack
    ]


def _stuck_at_stop(record: Record, outcome: Outcome, positions: dict[int, Position]) -> bool:
    """Says whether the job hung when it was stopped. A pause of a usual length is no hang."""
    # Where calls only enqueue, a rank can reach its end while the others are stuck.
    left = {
        e.rank
        for e in outcome.ranks.values()
        if e.code == 0 and outcome.before_stop(e, e.exit_time)
    }
    running = [position for rank, position in positions.items() if rank not in left]
    # Silence alone is no hang, since a scheduler may have suspended the whole job.
    if left and running and not any(position.responsive for position in running):
        return min(position.paused for position in running) >= _FROZEN_AT_STOP_SECONDS
    shortest = min((one.paused for one in running if one.responsive), default=math.inf)
    if shortest < _PAUSE_AT_STOP_SECONDS:
        return False
    all_paused = shortest >= 2 * stretches.longest_step_ms(record, outcome.attempt.number) / 1000
    if not all_paused or any(position.waiting for position in running):
        return all_paused
    # Where a wait for the device cannot be seen, a call that a peer has not issued shows it.
    ledgers = record.derived(reading.ledgers_of)[outcome.attempt.number]
    ahead = {rank for wait in waits.open_waits(ledgers, {}) for rank in wait.waiting}
    return any(positions[rank].could_wait_unseen for rank in ahead & positions.keys())


def at_the_end(record: Record, outcome: Outcome) -> Finding | None:
    endings = outcome.ranks.values()
    stalls = {ending.rank: ending.stall for ending in endings if ending.stall}
    raised = {e.rank: e.failure.data for e in endings if e.failure and not e.interrupted}
    number = outcome.attempt.number
    ledgers = record.derived(reading.ledgers_of)[number]
    difference = record.derived(reading.differences).get(number)
    if stalls and record.is_running and not outcome.failed:
        finding = while_stalled(stalls, outcome.attempt.world_size, raised, ledgers, difference)
        everyone = len(stalls) == outcome.attempt.world_size
        if everyone and any(of_stall(stall).waiting for stall in stalls.values()):
            finding.severity = ERROR
        return finding
    timed_out = [ending.rank for ending in endings if ending.trouble == "timeout"]
    times = [outcome.ranks[rank].gave_up_at for rank in timed_out]
    too_late: dict[int, float] = {}  # a rank may arrive after all, once a peer has given up
    if gave_up_at := min(filter(None, times), default=None):
        in_a_call = waits.in_a_call(ledgers, gave_up_at)
        positions = standing.at_the_timeout(outcome, gave_up_at, in_a_call)
        too_late = dict.fromkeys(outcome.ranks.keys() - set(timed_out), gave_up_at)
    else:
        positions = standing.at_the_end(outcome)
    cut_short = outcome.failed or bool(outcome.attempt.partial_ranks)
    is_stuck = bool(timed_out or (stalls and cut_short))
    if outcome.stop_signal and not is_stuck:
        is_stuck = _stuck_at_stop(record, outcome, positions)
    if not (positions and is_stuck):
        return None
    unseen = sorted(outcome.ranks.keys() - positions.keys())
    positions = hang_blame.with_transfers(positions, ledgers)
    blame = hang_blame.of_rendezvous(outcome, positions, unseen) or hang_blame.find(
        positions, unseen, ledgers, difference, too_late
    )
    finding = _finding(positions, blame)
    finding.evidence[:0] = _raised_before(raised)
    if victims := sorted(set(timed_out) - set(finding.ranks)):
        finding.evidence.append(f"Victims: {name_ranks(victims)} (timed out waiting).")
    if timed_out and not finding.ranks and (failure := outcome.ranks[timed_out[0]].failure):
        finding.evidence.append(f"Rank {timed_out[0]} raised {headline(failure.data)}")
    aborted = [ending for ending in endings if ending.abort_message]
    finding.evidence += [f"Rank {e.rank} was aborted with: {e.abort_message}" for e in aborted[:1]]
    hosts = {outcome.ranks[rank].host for rank in finding.ranks}
    if len(hosts) == 1:
        finding.evidence.append(f"Host of {name_ranks(finding.ranks)}: {hosts.pop()}.")
    return finding


def out_of_data(record: Record, outcome: Outcome) -> Finding | None:
    """Reports ranks that ran out of data, in a job that gloo aborted before it could hang."""
    difference = record.derived(reading.differences).get(outcome.attempt.number)
    if not (difference and difference.clash and difference.ran_out):
        return None
    blame = hang_blame.of_difference(difference)
    last = difference.clash.group.at(difference.clash.position)[blame.ranks[0]].step
    step = None if last is None else last + 1
    return Finding(
        code="hang",
        severity=ERROR,
        ranks=blame.ranks,
        step=step,
        summary=f"{at_step(step)}, {name_ranks(blame.ranks)} {blame.what}.",
        evidence=list(blame.evidence),
        advice=blame.advice,
    )


def _finding(positions: dict[int, Position], blame: Blame) -> Finding:
    steps = [positions[rank].step for rank in blame.ranks or positions if rank in positions]
    step = min((step for step in [*steps, blame.step] if step is not None), default=None)
    paused = duration(max(position.paused for position in positions.values()))
    subject = f"{name_ranks(blame.ranks)} {blame.what}" if blame.ranks else blame.what
    return Finding(
        code="hang",
        severity=ERROR,
        ranks=sorted(blame.ranks),
        step=step,
        summary=f"no progress for {paused} {at_step(step)}: {subject}.",
        evidence=[*blame.evidence[:1], *_stacks(positions, blame.ranks), *blame.evidence[1:]],
        advice=blame.advice,
    )


def _stacks(positions: dict[int, Position], blamed: list[int]) -> list[str]:
    groups = collections.defaultdict(list)
    for rank, position in sorted(positions.items()):
        groups[position._replace(paused=0)].append(rank)
    at_fault = set(blamed)
    ordered = sorted(groups.items(), key=lambda group: (group[1][0] not in at_fault, len(group[1])))
    evidence = [describe(ranks, position) for position, ranks in ordered[:_SHOWN_GROUPS]]
    if rest := [rank for _, ranks in ordered[_SHOWN_GROUPS:] for rank in ranks]:
        evidence.append(f"Other stacks: {name_ranks(rest)}; see `distlog events --kind 'job.*'`.")
    return evidence


def pauses(record: Record, outcome: Outcome, explained: bool) -> Iterator[Finding]:
    """Reports a stall that ended, as a note."""
    number = outcome.attempt.number
    stalls = record.typed(Stall, number)
    resumed = [event for event in record.typed(Resumed, number) if event.data.after == "stall"]
    if stalls and (resumed or not explained):
        together = [event.data for event in stalls if event.time - stalls[0].time < SILENT_SECONDS]
        busy = min(together, key=lambda stall: of_stall(stall).waiting)
        step = busy.state.current_step
        yield Finding(
            code="hang",
            severity=NOTE,
            step=step,
            summary=f"the job paused for over {duration(stalls[0].data.idle_seconds)}"
            f" {at_step(step)}, and then went on.",
            evidence=[describe([busy.rank], of_stall(busy))],
            advice="If such pauses are normal here, raise DISTLOG_STALL_SECONDS.",
        )
