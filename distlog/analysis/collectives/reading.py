"""Reads a run's ledgers, and finds the first difference in them that did harm."""

import collections
import signal
from typing import NamedTuple

from distlog.analysis.collectives import comparing, history
from distlog.analysis.collectives.comparing import Clash
from distlog.analysis.collectives.history import Slip
from distlog.analysis.collectives.ledgers import Ledgers
from distlog.analysis.collectives.rank_calls import KINDS, RankFacts
from distlog.analysis.failures import endings
from distlog.analysis.failures.endings import Outcome
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.record import Record
from distlog.events.collectives import Group
from distlog.events.job import Exit, Pause, RankState, Stall

_SLACK_SECONDS = 0.05
_GOT_TOO_MUCH = "op.preamble.length <= op.nbytes"  # in the message of gloo's abort


class Difference(NamedTuple):
    """At least one of `clash` and `slip` is there. A slip is the cause of its clash."""

    clash: Clash | None
    slip: Slip | None
    ran_out: list[int]  # the ranks with no data left, which makes it a hang and no mismatch

    @property
    def ranks(self) -> list[int]:
        if self.slip:
            return self.slip.ranks
        assert self.clash
        return self.ran_out or comparing.at_fault(self.clash)[0]


def ledgers_of(record: Record) -> dict[int, Ledgers]:
    """Returns the ledgers of each attempt, by its number."""
    found = {}
    for outcome in record.derived(endings.by_attempt):
        number, facts = outcome.attempt.number, collections.defaultdict[int, RankFacts](RankFacts)
        for kind in KINDS:
            for event in record.typed(kind, number):
                for rank in event.ranks:
                    facts[rank].add(event.data, event.step)
        # With no group at all, the ledger was disabled, and no rank's silence means anything.
        ranks = outcome.ranks.values() if record.typed(Group, number) else ()
        states = {ending.rank: state for ending in ranks if (state := _last_state(ending))}
        offsets = {ending.rank: ending.clock_offset for ending in ranks}
        reducing = _known_to_reduce(list(ranks))
        exits = [event.data.state for event in record.typed(Exit, number)]
        stalls = [e.data.state for kind in (Stall, Pause) for e in record.typed(kind, number)]
        found[number] = Ledgers(facts, states, offsets, reducing, [*exits, *stalls])
    return found


def _last_state(ending: Ending) -> RankState | None:
    stall = ending.stall or ending.pause
    return ending.state or (stall.state if stall else None)


def _known_to_reduce(ranks: list[Ending]) -> frozenset[int]:
    """gloo aborts only a rank that is in a call. If that rank got too much, a peer has sent it."""
    if any(_GOT_TOO_MUCH in (ending.abort_message or "") for ending in ranks):
        return frozenset(ending.rank for ending in ranks)
    return frozenset(ending.rank for ending in ranks if _was_aborted_by_gloo(ending))


def _was_aborted_by_gloo(ending: Ending) -> bool:
    is_native = ending.exit is not None and not ending.exit.fault_stack
    return ending.code == -signal.SIGABRT and is_native and ending.backend == "gloo"


def differences(record: Record) -> dict[int, Difference]:
    """Returns the first difference of each attempt that has one, by its number."""
    found = {}
    for outcome in record.derived(endings.by_attempt):
        ledgers = record.derived(ledgers_of)[outcome.attempt.number]
        is_stuck = any(ending.stall for ending in outcome.ranks.values())
        in_trouble = outcome.failed or is_stuck or any(e.trouble for e in outcome.ranks.values())
        finished = {ending.rank for ending in outcome.ranks.values() if _has_left(ending)}
        difference = first_difference(ledgers, in_trouble, finished)
        if difference and not _follows_a_failure(difference, outcome):
            found[outcome.attempt.number] = difference
    return found


def _has_left(ending: Ending) -> bool:
    return ending.finished and not ending.failure and not ending.exit_call


def first_difference(ledgers: Ledgers, in_trouble: bool, finished: set[int]) -> Difference | None:
    """A difference that is merely inferred counts only in a job that failed or stands still."""
    clashes = comparing.clashes(ledgers.groups, only_certain=not in_trouble)
    clash = min(clashes, key=lambda found: found.time, default=None)
    if clash:
        slip = history.find(clash.group, ledgers) if in_trouble else None
        if slip and _explains(slip, clash):
            return Difference(clash, slip, [])
        return Difference(clash, None, comparing.ran_out(clash, ledgers))
    if not (in_trouble and finished):
        return None
    for group in ledgers.groups:
        slip = history.find(group, ledgers) if len(set(group.issued.values())) > 1 else None
        if slip and _explains_the_end(slip, ledgers, finished):
            return Difference(None, slip, [])
    return None


def _explains(slip: Slip, clash: Clash) -> bool:
    """Says whether the sides of the clash are ranks that have slipped by different amounts."""
    lines = {(side.call.made.site, side.call.op) for side in clash.sides}
    by_side = [{slip.offsets.get(rank) for rank in side.ranks} for side in clash.sides]
    are_apart = sum(map(len, by_side)) == len(set().union(*by_side))
    return len(lines) > 1 and are_apart


def _explains_the_end(slip: Slip, ledgers: Ledgers, finished: set[int]) -> bool:
    """Says whether the ranks with the fewest calls are done, though they made no fewer steps."""
    fewest = min(slip.offsets.values())
    short = {rank for rank, offset in slip.offsets.items() if offset == fewest}
    furthest = max(ledgers.steps[rank] for rank in slip.offsets)
    return short <= finished and all(ledgers.steps[rank] == furthest for rank in short)


def _follows_a_failure(difference: Difference, outcome: Outcome) -> bool:
    """Clean-up code and signal handlers make calls that their peers do not expect."""
    if not (clash := difference.clash):
        return False
    calls = clash.group.at(clash.position)
    began = [outcome.stop_time] if outcome.stop_time else []
    for ending in outcome.ranks.values():
        if ending.failure and not ending.trouble:
            if ending.rank in calls and calls[ending.rank].made.in_handler:
                return True
            began.append(ending.failure.time)
        elif ending.exit_time and (ending.code or 0) < 0 and ending.code != -signal.SIGABRT:
            began.append(ending.exit_time)
    return bool(began) and min(began) < clash.time - _SLACK_SECONDS
