"""hang: ranks wait in a collective for ranks that are behind it or outside it."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.failures.endings import Ending, Outcome
from distlog.analysis.failures.exceptions import headline, peer_trouble
from distlog.analysis.failures.stack_text import stack_text
from distlog.analysis.findings.finding import ERROR, NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.steps import step_times
from distlog.analysis.wording import at_step, duration
from distlog.events.job import Failure, RankState, Resumed, Snapshot, Stall
from distlog.events.ranks import name_ranks

_PAUSE_AT_STOP_SECONDS = 3  # at a SIGTERM, a shorter pause is just a step
_SILENT_SECONDS = 5
_SHOWN_GROUPS = 6
_C10D_CALL = re.compile(r"torch/distributed/(?:distributed_c10d|rendezvous)\.py:\d+ in (\w+)")


class _Position(NamedTuple):
    step: int | None
    begun: int | None
    waiting: bool
    responsive: bool
    enqueued: int
    collective: str | None
    stack: tuple[str, ...]
    paused: float


def _position(state: RankState | None, responsive: bool = True) -> _Position:
    state = state or RankState()
    seen = state.snapshot or Snapshot()
    counts = seen.collectives
    return _Position(
        step=state.current_step,
        begun=state.step,
        waiting=seen.waiting,
        responsive=responsive,
        enqueued=counts.enqueued if counts else 0,
        collective=counts.last if counts else None,
        stack=tuple(seen.stack),
        paused=seen.paused_seconds,
    )


def _of_stall(stall: Stall) -> _Position:
    return _position(stall.state, stall.responsive)._replace(paused=stall.idle_seconds)


def _final_position(ending: Ending) -> _Position:
    # A stall shows the rank before the job's end disturbed it.
    if (stall := ending.stall or ending.pause) and ending.trouble != "timeout":
        return _of_stall(stall)
    if ending.failure and ending.trouble:
        position = _position(ending.failure.data.state)
        if ending.trouble == "timeout" or position.waiting:
            return position._replace(waiting=True, stack=tuple(ending.failure.data.stack))
        return position
    seen = ending.state.snapshot if ending.state else None
    silence = (ending.exit_time or 0) - ending.clock_offset - seen.us / 1e6 if seen else 0
    position = _position(ending.state, ending.finished or silence < _SILENT_SECONDS)
    if ending.failure and ending.interrupted:  # Ctrl-C: Python then goes on to its end
        at = _position(ending.failure.data.state)
        return at._replace(stack=tuple(ending.failure.data.stack))
    if ending.finished:
        return position._replace(waiting=False, stack=("(the end of the script)",))
    if ending.exit and ending.exit.fault_stack:
        return position._replace(stack=tuple(ending.exit.fault_stack))
    return position


def while_stalled(stalls: dict[int, Stall], world_size: int, raised: dict[int, Failure]) -> Finding:
    """`raised` holds the exceptions that ranks have not got over."""
    positions = {rank: _of_stall(stall) for rank, stall in stalls.items()}
    finding = _finding(positions, sorted(set(range(world_size)) - stalls.keys()))
    finding.severity = WARNING  # it may yet turn out to be a pause
    finding.evidence[:0] = _raised_before(raised)
    return finding


def _raised_before(raised: dict[int, Failure]) -> list[str]:
    own = {rank: failure for rank, failure in raised.items() if not peer_trouble(failure)}
    return [f"Before that, rank {rank} raised {headline(own[rank])}" for rank in sorted(own)[:1]]


def _positions(outcome: Outcome) -> dict[int, _Position]:
    return {
        rank: _final_position(ending) for rank, ending in outcome.ranks.items() if _was_seen(ending)
    }


def _was_seen(ending: Ending) -> bool:
    """A step alone, as with the watchdog disabled, does not show whether the rank was waiting."""
    has_stack = ending.state and ending.state.snapshot
    return any((has_stack, ending.failure, ending.stall, ending.pause, ending.finished))


def last_stacks(outcome: Outcome) -> list[str]:
    groups = collections.defaultdict(list)
    for rank, position in _positions(outcome).items():
        groups[position.stack].append(rank)
    return [
        stack_text(f"The last stack of {name_ranks(ranks)}:", list(stack))
        for stack, ranks in sorted(groups.items(), key=lambda group: -len(group[1]))[:_SHOWN_GROUPS]
        if stack
    ]


def _stuck_at_stop(record: Record, outcome: Outcome, positions: dict[int, _Position]) -> bool:
    """A pause like earlier ones, such as another checkpoint, is no hang."""
    steps_ms = [rank.max_ms for rank in step_times(record, outcome.attempt.number)]
    usual = max(_PAUSE_AT_STOP_SECONDS, 2 * max(steps_ms, default=0) / 1000)
    all_paused = all(p.paused >= usual or not p.responsive for p in positions.values())
    return all_paused and any(position.waiting for position in positions.values())


def at_the_end(record: Record, outcome: Outcome) -> Finding | None:
    endings = outcome.ranks.values()
    stalls = {ending.rank: ending.stall for ending in endings if ending.stall}
    raised = {e.rank: e.failure.data for e in endings if e.failure and not e.interrupted}
    if stalls and record.is_running and not outcome.failed:
        finding = while_stalled(stalls, outcome.attempt.world_size, raised)
        everyone = len(stalls) == outcome.attempt.world_size
        if everyone and any(_of_stall(stall).waiting for stall in stalls.values()):
            finding.severity = ERROR
        return finding
    positions = _positions(outcome)
    timed_out = [ending.rank for ending in endings if ending.trouble == "timeout"]
    cut_short = outcome.failed or bool(outcome.attempt.partial_ranks)
    stuck_at_stop = outcome.stop_signal and _stuck_at_stop(record, outcome, positions)
    stalled_to_the_end = stalls and cut_short
    if not positions or not any((timed_out, stalled_to_the_end, stuck_at_stop)):
        return None
    finding = _finding(positions, sorted(outcome.ranks.keys() - positions.keys()))
    finding.evidence[:0] = _raised_before(raised)
    if victims := sorted(set(timed_out) - set(finding.ranks)):
        finding.evidence.append(f"Victims: {name_ranks(victims)} (timed out waiting).")
    if timed_out and not finding.ranks and (failure := outcome.ranks[timed_out[0]].failure):
        finding.evidence.append(f"Rank {timed_out[0]} raised {headline(failure.data)}")
    hosts = {outcome.ranks[rank].host for rank in finding.ranks}
    if len(hosts) == 1:
        finding.evidence.append(f"Host of {name_ranks(finding.ranks)}: {hosts.pop()}.")
    return finding


def _blame(positions: dict[int, _Position], unseen: list[int]) -> tuple[list[int], str, str]:
    """The ranks that the others wait for, what is wrong with them, and what to do."""
    if silent := [rank for rank, p in positions.items() if not p.responsive]:
        advice = "The process is stopped, swapped out, or in native code that holds the GIL."
        return silent, "stopped responding", advice
    outside = [rank for rank, p in positions.items() if not p.waiting]
    if len(outside) == len(positions):
        advice = "If this is loading, evaluation or a checkpoint, raise DISTLOG_STALL_SECONDS."
        return [], "no rank is waiting in a collective", advice
    if outside:
        advice = (
            "See what that stack waits for. If it is evaluation or a checkpoint, raise the process"
            " group's timeout and DISTLOG_STALL_SECONDS."
        )
        return outside, "stayed outside the collective that the others wait in", advice
    steps = {rank: -1 if p.begun is None else p.begun for rank, p in positions.items()}
    for values in (steps, {rank: p.enqueued for rank, p in positions.items()}):
        furthest = max(values.values())
        if behind := [rank for rank, value in values.items() if value < furthest]:
            advice = "Give every rank the same number of batches and the same collectives."
            ahead = name_ranks(values.keys() - behind)
            return behind, f"fell behind, in another collective than {ahead}", advice
    if unseen:
        advice = "They may be working still, or gone, or their record may be on another node."
        return [], f"{name_ranks(positions)} stood waiting, but not {name_ranks(unseen)}", advice
    places = collections.Counter(p.stack for p in positions.values()).most_common()
    if len(places) > 1 and places[0][1] > len(positions) / 2:
        odd = [rank for rank, p in positions.items() if p.stack != places[0][0]]
        return odd, "called another collective than the rest", "Make all ranks take one branch."
    if len(places) > 1:
        return [], "the ranks wait in different collectives", "Make all ranks take one branch."
    return [], "all ranks wait in the same collective", "Check the network between the hosts."


def _finding(positions: dict[int, _Position], unseen: list[int]) -> Finding:
    blamed, what, advice = _blame(positions, unseen)
    steps = [positions[rank].step for rank in blamed or positions]
    step = min((step for step in steps if step is not None), default=None)
    paused = duration(max(position.paused for position in positions.values()))
    subject = f"{name_ranks(blamed)} {what}" if blamed else what
    return Finding(
        code="hang",
        severity=ERROR,
        ranks=sorted(blamed),
        step=step,
        summary=f"no progress for {paused} {at_step(step)}: {subject}.",
        evidence=_stacks(positions, blamed),
        advice=advice,
    )


def _stacks(positions: dict[int, _Position], blamed: list[int]) -> list[str]:
    groups = collections.defaultdict(list)
    for rank, position in sorted(positions.items()):
        groups[position._replace(paused=0)].append(rank)
    ordered = sorted(groups.items(), key=lambda group: (group[1][0] not in blamed, len(group[1])))
    evidence = [_describe(ranks, position) for position, ranks in ordered[:_SHOWN_GROUPS]]
    if rest := [rank for _, ranks in ordered[_SHOWN_GROUPS:] for rank in ranks]:
        evidence.append(f"Other stacks: {name_ranks(rest)}; see `distlog events --kind 'job.*'`.")
    return evidence


def _describe(ranks: list[int], position: _Position) -> str:
    doing = f"waiting in {position.collective or 'a collective'}"
    if position.stack and _C10D_CALL.search(position.stack[-1]):
        outermost = _C10D_CALL.findall("\n".join(position.stack))[0]
        doing = f"waiting in {outermost}"  # the Flight Recorder does not know all of these
    if not position.waiting:
        doing = "in no collective"
    doing += f" ({position.enqueued} begun so far)"
    if not position.responsive:
        doing = f"not responding; up to a second before that, it was {doing}"
    where = (
        at_step(position.step)
        if position.step == position.begun
        else f"after step {position.begun}"
    )
    return stack_text(f"{name_ranks(ranks)}, {where}, {doing}:", list(position.stack))


def pauses(record: Record, outcome: Outcome, explained: bool) -> Iterator[Finding]:
    """A stall that ended is no error."""
    number = outcome.attempt.number
    stalls = record.typed(Stall, number)
    resumed = [event for event in record.typed(Resumed, number) if event.data.after == "stall"]
    if stalls and (resumed or not explained):
        together = [event.data for event in stalls if event.time - stalls[0].time < _SILENT_SECONDS]
        busy = min(together, key=lambda stall: _of_stall(stall).waiting)
        step = busy.state.current_step
        yield Finding(
            code="hang",
            severity=NOTE,
            step=step,
            summary=f"the job paused for over {duration(stalls[0].data.idle_seconds)}"
            f" {at_step(step)}, and then went on.",
            evidence=[_describe([busy.rank], _of_stall(busy))],
            advice="If such pauses are normal here, raise DISTLOG_STALL_SECONDS.",
        )
