"""Puts together how each attempt ended: each rank's ending, and any stop from outside."""

import collections
from dataclasses import dataclass

from msgspec.structs import replace

from distlog.analysis.clocks import clock_offsets
from distlog.analysis.failures import exceptions, overdue, without_agent
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.record import Record
from distlog.analysis.wording import signal_name
from distlog.events import last_words
from distlog.events.collectives import Group, only_enqueues
from distlog.events.job import (
    Exit,
    ExitCall,
    Failure,
    Finish,
    LaunchFailure,
    Memory,
    Node,
    Pause,
    ProcessGroup,
    Resumed,
    SlurmJob,
    SlurmStop,
    Stall,
    Start,
    Stopped,
)
from distlog.events.ranks import MAX_RANK
from distlog.merge.manifest import Attempt
from distlog.merge.rows import Typed
from distlog.store import progress

_SLURMS_SIGNALS = (-15, -9, None)
_SIGNAL_SLACK_SECONDS = 0.5  # a scheduler may signal the ranks just before their launcher
_LIMIT_SECONDS = 90  # Slurm looks at its time limits twice a minute


@dataclass
class Outcome:
    attempt: Attempt
    ranks: dict[int, Ending]
    stop_signal: str | None = None  # the job as a whole was stopped from outside
    stop_time: float | None = None
    stop_cause: str | None = None  # where Slurm has told it
    launch_failure: LaunchFailure | None = None
    slurm: SlurmJob | None = None

    @property
    def failed(self) -> bool:
        return bool(self.launch_failure) or any(ending.failed for ending in self.ranks.values())

    def before_stop(self, ending: Ending, time: float | None) -> bool:
        if self.stop_time is None or time is None:
            return self.stop_time is None
        slack = _SIGNAL_SLACK_SECONDS if ending.launcher_signalled else 0
        return time < self.stop_time - slack


def by_attempt(record: Record) -> list[Outcome]:
    return [_outcome(record, attempt) for attempt in record.manifest.attempts]


def of_attempt(record: Record, attempt: int) -> Outcome:
    return next(one for one in record.derived(by_attempt) if one.attempt.number == attempt)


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
    ranks = {rank: Ending(rank) for rank in range(min(attempt.world_size, MAX_RANK))}

    def of(rank: int) -> Ending:
        return ranks.setdefault(rank, Ending(rank))

    for host, theirs in attempt.hosts.items():
        for rank in theirs:
            of(rank).host = host
    for rank, ending in ranks.items():
        ending.clock_offset = record.derived(clock_offsets).seconds(number, rank)
    for rank, writer in progress.latest_by_rank(record.states, number).items():
        of(rank).state = record.states[writer]
    for exited in record.typed(Exit, number):
        ending = of(exited.data.rank)
        if ending.exit and not attempt.launcher_abilities.sees_exit_codes:
            ending.exit = without_agent.both(ending.exit, exited.data)
        else:
            ending.exit, ending.exit_time = exited.data, exited.time + ending.clock_offset
        ending.state = exited.data.state or ending.state
    for rank, ending in ranks.items():
        ending.memory = record.memory_samples.get((number, rank))
    for memory in record.typed(Memory, number):
        of(memory.data.rank).memory = memory.data
    for finish in record.typed(Finish, number):
        for rank in finish.ranks:
            of(rank).finished = True
    for group in record.typed(ProcessGroup, number):
        for rank in group.ranks:
            of(rank).backend = group.data.backend
    for made in record.typed(Group, number):
        limit = made.data.timeout_seconds
        if limit and only_enqueues(made.data.backend):
            for ending in map(of, made.ranks):
                ending.backend = made.data.backend  # also where the default group is gloo's
                ending.timeout_seconds = min(filter(None, (limit, ending.timeout_seconds)))
    _add_abort_messages(record, number, ranks)
    for call in record.typed(ExitCall, number):
        for rank in call.ranks:
            of(rank).exit_call = call.data
    outcome = Outcome(attempt, ranks)
    for start in record.typed(Start, number):
        outcome.slurm = start.data.slurm or outcome.slurm
    has_ranks = any(w.attempt == number and w.rank is not None for w in record.manifest.writers)
    if not has_ranks and (failures := record.typed(LaunchFailure, number)):
        outcome.launch_failure = failures[-1].data
    resumed = {(e.data.rank, e.data.after): e.time for e in record.typed(Resumed, number)}
    for stall in record.typed(Stall, number):
        ending = of(stall.data.rank)
        moved = ending.state is not None and ending.state.beats > stall.data.state.beats
        if stall.time > resumed.get((ending.rank, "stall"), 0) and not moved:
            ending.stall = stall.data
    for pause in record.typed(Pause, number):
        ending = of(pause.data.rank)
        if pause.time > resumed.get((ending.rank, "pause"), 0) and not ending.state:
            ending.pause = pause.data
    overdue.add_to(record, number, ranks)
    _add_failures(record, outcome, resumed)
    if not attempt.launcher_abilities.sees_exit_codes:
        without_agent.add_signals(record, number, ranks)
        without_agent.mark_victims(ranks)
    _find_stop(record, outcome)
    _find_stop_cause(record, outcome)
    return outcome


def _add_abort_messages(record: Record, attempt: int, ranks: dict[int, Ending]) -> None:
    """Takes each message from the launcher's console, or from what torchrun has teed."""
    aborted = {rank: ending for rank, ending in ranks.items() if ending.code == -6}
    if not aborted:
        return
    for ending in aborted.values():
        ending.abort_message = ending.exit.abort_message if ending.exit else None
    where = " OR ".join(f"contains(data, '{mark}')" for mark in last_words.MARKS)
    lines = collections.defaultdict(list)
    for event in record.events(["log"], aborted, attempt=attempt, where=f"({where})"):
        for rank in aborted.keys() & event.ranks:
            lines[rank].append(event.data["message"])
    for rank, said in lines.items():
        aborted[rank].abort_message = last_words.reason(said) or aborted[rank].abort_message


def _add_failures(record: Record, outcome: Outcome, resumed: dict[tuple[int, str], float]) -> None:
    number = outcome.attempt.number
    raised: dict[int, list[Typed[Failure]]] = collections.defaultdict(list)
    for event in record.typed(Failure, number):
        for rank in event.ranks:
            raised[rank].append(event)
    for rank, ending in outcome.ranks.items():
        errors = [replace(event, time=event.time + ending.clock_offset) for event in raised[rank]]
        ending.thread_failures = [event for event in errors if event.data.origin == "thread"]
        # A script may leave its `except` block first, and exit with an error code afterwards.
        gave_up = (ending.code or 0) > 0 and not ending.stopped_by_launcher
        resumed_at = 0 if gave_up else resumed.get((rank, "exception"), 0) + ending.clock_offset
        in_main = [event for event in errors if event.data.origin != "thread"]
        # A script can catch SystemExit too.
        in_main = [e for e in in_main if e.data.origin != "exiting" or ending.code != 0]
        ending.failure = exceptions.fatal(in_main, ending.state, resumed_at)
    given_up = [e for e in outcome.ranks.values() if (e.code or 0) > 0 or e.exit_call]
    unexplained = {e.rank: e.state for e in given_up if e.state and not e.failure}
    for rank, event in exceptions.logged(record, number, unexplained).items():
        ending = outcome.ranks[rank]
        ending.failure = replace(event, time=event.time + ending.clock_offset)


def _find_stop(record: Record, outcome: Outcome) -> None:
    number = outcome.attempt.number
    interrupted = [ending for ending in outcome.ranks.values() if ending.interrupted]
    signalled = list(outcome.ranks.values())
    if stops := record.typed(Stopped, number):
        offsets = {rank: ending.clock_offset for rank, ending in outcome.ranks.items()}
        outcome.stop_signal = stops[0].data.signal
        outcome.stop_time = min(s.time + offsets.get(s.data.first_rank, 0) for s in stops)
        firsts = {stop.data.first_rank for stop in stops}
        nodes = [event.data.ranks for event in record.typed(Node, number)]
        spared = {rank for ranks in nodes if firsts.isdisjoint(ranks) for rank in ranks}
        signalled = [ending for ending in signalled if ending.rank not in spared]
    elif typed := [e.failure.time for e in interrupted if e.by_keyboard and e.failure]:
        outcome.stop_signal, outcome.stop_time = "SIGINT", min(typed)
    elif len(interrupted) == len(outcome.ranks):
        outcome.stop_signal = signal_name(interrupted[0].code or 0)
        outcome.stop_time = min(ending.exit_time or 0 for ending in interrupted)
    elif (told := record.typed(SlurmStop, number)) and not _has_agent(outcome):
        # The ranks handled its signal, or not all of their records show it.
        deaths = [e.exit_time for e in signalled if e.exit_time and e.code in _SLURMS_SIGNALS]
        outcome.stop_signal, outcome.stop_time = "SIGTERM", min([told[0].time, *deaths])
    if outcome.stop_signal:
        for ending in signalled:
            ending.launcher_signalled = True


def _has_agent(outcome: Outcome) -> bool:
    return outcome.attempt.launcher_abilities.runs_node_process


def _find_stop_cause(record: Record, outcome: Outcome) -> None:
    ends = outcome.slurm.ends if outcome.slurm else None
    if not (outcome.stop_signal and outcome.stop_time):
        return
    if told := record.typed(SlurmStop, outcome.attempt.number):
        outcome.stop_cause = told[0].data.cause
    elif ends and outcome.stop_signal == "SIGTERM":
        is_at_limit = 0 <= outcome.stop_time - ends < _LIMIT_SECONDS
        outcome.stop_cause = "time limit" if is_at_limit else None
