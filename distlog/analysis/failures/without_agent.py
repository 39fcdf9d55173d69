"""Works out what an agent would have recorded of ranks that had none, from their traces."""

import signal
from pathlib import Path

from msgspec.structs import replace

from distlog.analysis.failures import fault_file
from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.record import Record
from distlog.events.job import Exit
from distlog.store import progress

_SENT_TO_STOP = (None, -signal.SIGTERM, -signal.SIGKILL)


def both(first: Exit, second: Exit) -> Exit:
    """Joins two exits, since the rank, its watcher and its parent may each know a part."""
    fuller = second if second.state else first
    return replace(
        fuller,
        code=second.code if first.code is None else first.code,
        stopped_by_launcher=first.stopped_by_launcher,
    )


def add_signals(record: Record, attempt: int, ranks: dict[int, Ending]) -> None:
    """Reads the fault files, since a scheduler may kill a rank's watcher along with the rank."""
    for rank, writer in progress.latest_by_rank(record.states, attempt).items():
        ending, path = ranks[rank], record.files.get(writer.name + progress.FAULT_SUFFIX)
        has_ended_well = ending.finished and not ending.failure
        if path and not (ending.exit or has_ended_well) and (fault := fault_file.read(Path(path))):
            ending.exit = Exit(rank=rank, code=fault.code, fault_stack=fault.stack)
            ending.exit_time = fault.time


def mark_victims(ranks: dict[int, Ending]) -> None:
    """Whatever started the ranks may stop the rest when one fails, and tell nobody."""
    for ending in ranks.values():
        raised_at = ending.failure.time if ending.failure else 0
        if ending.stopped_by_launcher and raised_at > (ending.exit_time or 0):
            ending.failure = ending.failure if ending.trouble else None
    errors = [e.failure.time for e in ranks.values() if e.failure and _failed_by_itself(e)]
    deaths = [(e.exit_time, e.rank) for e in ranks.values() if e.exit_time and _failed_by_itself(e)]
    first_error, (first_death, first_dead) = min(errors, default=0), min(deaths, default=(0, None))
    for ending in ranks.values():
        if not (ending.exit and ending.exit_time and ending.code in _SENT_TO_STOP):
            continue
        seen = ending.snapshot
        # A death may be noticed late, so only a sign of life after another's puts this one second.
        has_outlived = (
            first_dead not in (None, ending.rank) and seen and seen.us / 1e6 > first_death
        )
        follows_error = first_error and first_error < ending.exit_time
        if (has_outlived or follows_error) and not ending.failure:
            ending.exit = replace(ending.exit, stopped_by_launcher=True)


def _failed_by_itself(ending: Ending) -> bool:
    """SIGTERM reaches a cancelled job's ranks one after another, and is no failure of theirs."""
    return ending.failed and not (
        ending.trouble or ending.interrupted or ending.stopped_by_launcher
    )
