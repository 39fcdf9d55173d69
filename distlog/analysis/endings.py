"""How each rank of each attempt ended, and whether it merely lost a peer."""

import re
from dataclasses import dataclass, field

from distlog.analysis.record import Record
from distlog.analysis.wording import signal_name
from distlog.events.job import (
    Clock,
    Exit,
    Failure,
    Finish,
    Memory,
    RankState,
    Resumed,
    Stall,
    Stopped,
)
from distlog.merge.manifest import Attempt
from distlog.merge.rows import Typed
from distlog.store import progress

_FROM_C10D = re.compile(r"gloo|nccl|c10d|TCPStore|\bDist\w*Error|ProcessGroup|monitoredBar", re.I)
_TIMEOUT = re.compile(r"timed out|timeout", re.I)
_LOST = re.compile(
    r"closed by peer|reset by peer|connection (was likely )?(closed|refused|reset)|broken pipe"
    r"|remote process exited|ncclRemoteError|communicator was aborted|failed to recv|socket closed"
    r"|connectFullMesh|pair closure|unexpected EOF",
    re.I,
)
_STOP_SIGNALS = (-1, -2, -3, -15)
_CLOCK_SLACK_SECONDS = 0.5


def peer_trouble(failure: Failure) -> str | None:
    """'timeout' or 'lost' for an error that another rank caused. The first of a chain decides."""
    first = failure.causes[-1] if failure.causes else f"{failure.type}: {failure.message}"
    if not _FROM_C10D.search(first):
        return None
    return "timeout" if _TIMEOUT.search(first) else "lost" if _LOST.search(first) else None


@dataclass
class Ending:
    rank: int
    host: str = "an unknown host"
    exit: Exit | None = None
    exit_time: float | None = None  # like all times here, on the clock of rank 0's node
    state: RankState | None = None
    finished: bool = False
    failure: Typed[Failure] | None = None  # what ended its main thread
    thread_failures: list[Typed[Failure]] = field(default_factory=list)
    stall: Stall | None = None  # one that never ended
    memory: Memory | None = None
    clock_offset: float = 0.0

    @property
    def code(self) -> int | None:
        return self.exit.code if self.exit else None

    @property
    def step(self) -> int | None:
        state = self.failure.data.state if self.failure else self.state
        return state.current_step if state else None

    @property
    def trouble(self) -> str | None:
        if self.failure:
            return peer_trouble(self.failure.data)
        seen = self.state and self.state.snapshot
        # NCCL's watchdog ends a timed-out rank with abort(), past Python.
        aborted = self.code == -6 and seen and seen.waiting and seen.paused_seconds >= 5
        return "timeout" if aborted else None

    @property
    def interrupted(self) -> bool:
        by_keyboard = self.failure is not None and self.failure.data.type == "KeyboardInterrupt"
        return by_keyboard or (self.code in _STOP_SIGNALS and not self.stopped_by_launcher)

    @property
    def stopped_by_launcher(self) -> bool:
        return bool(self.exit and self.exit.stopped_by_launcher)

    @property
    def failed(self) -> bool:
        if self.exit:
            return self.code != 0
        return bool(self.failure and self.failure.data.origin == "uncaught")


@dataclass
class Outcome:
    attempt: Attempt
    ranks: dict[int, Ending]
    stop_signal: str | None = None  # the job as a whole was stopped from outside
    stop_time: float | None = None

    @property
    def failed(self) -> bool:
        return any(ending.failed for ending in self.ranks.values())

    def before_stop(self, time: float | None) -> bool:
        if self.stop_time is None or time is None:
            return self.stop_time is None
        return time < self.stop_time - _CLOCK_SLACK_SECONDS


def by_attempt(record: Record) -> list[Outcome]:
    return [_outcome(record, attempt) for attempt in record.manifest.attempts]


def status(record: Record) -> str:
    last = record.derived(by_attempt)[-1]
    if last.stop_signal:
        return "stopped"
    if last.failed:
        return "failed"
    if record.is_running:
        return "running"
    known = [ending.code == 0 or ending.finished for ending in last.ranks.values()]
    return "succeeded" if known[0] and not last.attempt.partial_ranks else "unknown"


def _outcome(record: Record, attempt: Attempt) -> Outcome:
    number = attempt.number
    ranks = {rank: Ending(rank) for rank in range(min(attempt.world_size, 1 << 20))}

    def of(rank: int) -> Ending:
        return ranks.setdefault(rank, Ending(rank))

    for host, theirs in attempt.hosts.items():
        for rank in theirs:
            of(rank).host = host
    for clock in record.typed(Clock):
        for rank in clock.data.ranks if clock.attempt <= number else ():
            of(rank).clock_offset = clock.data.offset_us / 1e6
    for rank, writer in progress.latest_by_rank(record.states, number).items():
        of(rank).state = record.states[writer]
    for exited in record.typed(Exit, number):
        ending = of(exited.data.rank)
        ending.exit, ending.exit_time = exited.data, exited.time + ending.clock_offset
        ending.state = exited.data.state or ending.state
    for memory in record.typed(Memory, number):
        of(memory.data.rank).memory = memory.data
    for finish in record.typed(Finish, number):
        for rank in finish.ranks:
            of(rank).finished = True
    resumed = {(e.data.rank, e.data.after): e.time for e in record.typed(Resumed, number)}
    for stall in record.typed(Stall, number):
        if stall.time > resumed.get((stall.data.rank, "stall"), 0):
            of(stall.data.rank).stall = stall.data
    for failure in record.typed(Failure, number):
        for rank in failure.ranks:
            _add_failure(of(rank), failure, resumed.get((rank, "exception"), 0))
    outcome = Outcome(attempt, ranks)
    _find_stop(record, outcome)
    return outcome


def _add_failure(ending: Ending, event: Typed[Failure], resumed_at: float) -> None:
    failure, earlier = event.data, ending.failure
    corrected = Typed(event.time + ending.clock_offset, event.attempt, [ending.rank], None, failure)
    if failure.origin == "thread":
        ending.thread_failures.append(corrected)
    elif failure.origin == "handling":
        went_on = ending.state is not None and ending.state.beats > failure.state.beats
        gave_up = (ending.code or 0) > 0 and not ending.stopped_by_launcher
        settled = earlier is not None and earlier.data.origin == "uncaught"
        if not (went_on or settled) and (gave_up or resumed_at < event.time):
            ending.failure = earlier if earlier and _led_to(earlier.data, failure) else corrected
    elif earlier and _led_to(earlier.data, failure):
        # The clean-up failed too. Where that was only a lost peer, the first error is the story.
        lost_peer = _FROM_C10D.search(f"{failure.type}: {failure.message}")
        ending.failure = earlier if lost_peer else corrected
    else:
        ending.failure = corrected


def _led_to(first: Failure, second: Failure) -> bool:
    return any(f"{first.type}: {first.message}"[:200].strip() in cause for cause in second.causes)


def _find_stop(record: Record, outcome: Outcome) -> None:
    interrupted = [ending for ending in outcome.ranks.values() if ending.interrupted]
    if stops := record.typed(Stopped, outcome.attempt.number):
        offsets = {rank: ending.clock_offset for rank, ending in outcome.ranks.items()}
        outcome.stop_signal = stops[0].data.signal
        outcome.stop_time = min(s.time + offsets.get(s.data.first_rank, 0) for s in stops)
    elif interrupted and (
        len(interrupted) == len(outcome.ranks) or any(ending.failure for ending in interrupted)
    ):
        first = interrupted[0]
        outcome.stop_signal = "SIGINT" if first.failure else signal_name(first.code or 0)
        outcome.stop_time = first.failure.time if first.failure else first.exit_time
