"""Where each rank stood when its job stalled or failed."""

import re
from typing import NamedTuple

from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.failures.stack_text import stack_text
from distlog.analysis.wording import at_step, count
from distlog.events import last_words
from distlog.events.job import RankState, Snapshot, Stall
from distlog.events.ranks import name_ranks

SILENT_SECONDS = 5
_THE_END = "(the end of the script)"
_C10D_CALL = re.compile(r"torch/distributed/(?:distributed_c10d|rendezvous)\.py:\d+ in (\w+)")
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3[^/]*/(?!(site|dist)-packages/)|<frozen ")


class Position(NamedTuple):
    step: int | None
    begun: int | None
    waiting: bool  # it was seen to wait in a collective or for its device
    responsive: bool
    enqueued: int
    collective: str | None
    stack: tuple[str, ...]
    paused: float
    knows_completed: bool = True  # the record says how many of its collectives have ended
    waits_on_host: bool = False  # it sleeps in a system call that no wait for a device uses

    @property
    def could_wait_unseen(self) -> bool:
        """Says whether a wait for the device, as in `.item()`, would look like this position."""
        if self.waiting or self.knows_completed or not self.responsive or not self.stack:
            return False
        if self.waits_on_host:
            return False
        innermost = self.stack[-1]
        is_loading = "/torch/utils/data/" in innermost
        return not (is_loading or innermost == _THE_END or _STANDARD_LIBRARY.search(innermost))


def _position(state: RankState | None, responsive: bool = True) -> Position:
    state = state or RankState()
    seen = state.snapshot or Snapshot()
    counts = seen.collectives
    return Position(
        step=state.current_step,
        begun=state.step,
        waiting=seen.waiting,
        responsive=responsive,
        enqueued=counts.enqueued if counts else 0,
        collective=counts.last if counts else None,
        stack=tuple(seen.stack),
        paused=seen.paused_seconds,
        knows_completed=counts.knows_completed if counts else True,
        waits_on_host=counts.waits_on_host if counts else False,
    )


def of_stall(stall: Stall) -> Position:
    return _position(stall.state, stall.responsive)._replace(paused=stall.idle_seconds)


def at_the_end(outcome: Outcome) -> dict[int, Position]:
    endings = filter(_was_seen, outcome.ranks.values())
    return {ending.rank: _final(ending, outcome.stop_time) for ending in endings}


def at_the_timeout(outcome: Outcome, gave_up_at: float, in_a_call: set[int]) -> dict[int, Position]:
    """On NCCL, ranks may go on between a timeout and their end, which hides where they stood."""
    positions = at_the_end(outcome)
    for rank, ending in outcome.ranks.items():
        # Its last snapshot may be from after the error that ended its wait.
        if rank in in_a_call and ending.failure and ending.trouble == "lost":
            stack = tuple(ending.failure.data.stack)
            positions[rank] = positions[rank]._replace(waiting=True, stack=stack)
    stood = {rank: e.overdue for rank, e in outcome.ranks.items() if e.overdue and e.went_on}
    for rank, overdue in stood.items():
        ending = outcome.ranks[rank]
        then = of_stall(overdue)._replace(
            paused=max(overdue.idle_seconds, ending.timeout_seconds or 0)
        )
        positions[rank] = then._replace(waiting=then.waiting or ending.trouble == "timeout")
    victims = [p for rank, p in positions.items() if outcome.ranks[rank].trouble == "timeout"]
    for rank, position in positions.items():
        if victims and _was_at_work(outcome.ranks[rank], gave_up_at) and position.waiting:
            step, begun = victims[0].step, victims[0].begun
            positions[rank] = position._replace(waiting=False, stack=(), step=step, begun=begun)
    return positions


def _was_at_work(ending: Ending, gave_up_at: float) -> bool:
    """Says whether a rank on NCCL kept moving, as in an evaluation, until its peers' timeout."""
    seen = ending.snapshot
    if not (seen and ending.timeout_seconds) or ending.overdue or ending.trouble:
        return False
    return ending.time_of(seen) - seen.paused_seconds > gave_up_at


def _was_seen(ending: Ending) -> bool:
    """A step alone, as with the watchdog disabled, does not show whether the rank was waiting."""
    return any((ending.snapshot, ending.failure, ending.stall, ending.pause, ending.finished))


def _final(ending: Ending, stop_time: float | None) -> Position:
    stall = ending.stall or ending.pause
    if ending.failure and ending.trouble:
        position = _position(ending.failure.data.state)
        if ending.trouble == "timeout" or position.waiting:
            return position._replace(waiting=True, stack=tuple(ending.failure.data.stack))
        return position
    if ending.failure and ending.interrupted:  # Ctrl-C: Python then goes on to its end
        at = _position(ending.failure.data.state)
        return at._replace(stack=tuple(ending.failure.data.stack))
    seen = ending.snapshot
    if stall and (ending.finished or not seen):  # a signal has ended its wait since
        return of_stall(stall)
    silence = (ending.exit_time or 0) - ending.time_of(seen) if seen else 0
    position = _position(ending.state, ending.finished or silence < SILENT_SECONDS)
    if seen and stop_time and not position.responsive:  # it could not count its own pause
        silence_at_stop = stop_time - ending.time_of(seen)
        position = position._replace(paused=position.paused + max(silence_at_stop, 0))
    if stall and not stall.responsive:
        position = position._replace(responsive=False, paused=stall.idle_seconds)
    if ending.finished:
        return position._replace(waiting=False, stack=(_THE_END,))
    if ending.exit and ending.exit.fault_stack:
        position = position._replace(stack=tuple(ending.exit.fault_stack))
    # It was stopped while it printed the error that ended its wait.
    is_reporting = any(frame.endswith("excepthook") for frame in position.stack)
    # NCCL also aborts the peers of a rank that has timed out, and says so in other words.
    has_timed_out = last_words.is_timeout(ending.abort_message or "")
    return position._replace(waiting=True) if is_reporting or has_timed_out else position


def describe(ranks: list[int], position: Position) -> str:
    doing = f"waiting in {position.collective or 'a collective'}"
    if position.stack and _C10D_CALL.search(position.stack[-1]):
        outermost = _C10D_CALL.findall("\n".join(position.stack))[0]
        doing = f"waiting in {outermost}"  # the Flight Recorder does not know all of these
    if not position.waiting:
        doing = "not known to be waiting" if position.could_wait_unseen else "in no collective"
    doing += f" ({count(position.enqueued, 'collective')} begun so far)"
    if not position.responsive:
        doing = f"not responding; up to a second earlier it was {doing}"
    where = (
        at_step(position.step)
        if position.step == position.begun
        else f"after step {position.begun}"
    )
    return stack_text(f"{name_ranks(ranks)}, {where}, {doing}:", list(position.stack))
