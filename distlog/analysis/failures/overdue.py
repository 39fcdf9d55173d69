"""Finds the standstill in which a timeout of NCCL's passed.

The abort comes up to a minute later. Meanwhile the ranks may go on, and stand still again.
"""

import collections
import math
from typing import NamedTuple

from distlog.analysis.failures.rank_ending import Ending
from distlog.analysis.record import Record
from distlog.events.job import Overdue, Resumed

_ABORT_SECONDS = 90  # that minute, and time for torch's dump


class _Standstill(NamedTuple):
    told: Overdue
    began: float
    ended: float  # infinite if it lasted to the rank's end


def add_to(record: Record, attempt: int, ranks: dict[int, Ending]) -> None:
    by_rank = _last_standstills(record, attempt, ranks)
    timeouts = [_timed_out_at(one, ranks[rank]) for rank in by_rank for one in by_rank[rank]]
    first = min(filter(None, timeouts), default=None)
    for rank, standstills in by_rank.items():
        chosen = next((one for one in standstills if first and one.ended >= first), standstills[-1])
        ranks[rank].overdue, ranks[rank].went_on = chosen.told, chosen.ended < math.inf


def _last_standstills(
    record: Record, attempt: int, ranks: dict[int, Ending]
) -> dict[int, list[_Standstill]]:
    """Leaves out those that were over too long before the rank's end to have caused it."""
    resumed = collections.defaultdict(list)
    for event in record.typed(Resumed, attempt):
        if event.data.after == "overdue":
            resumed[event.data.rank].append(event.time)
    found = collections.defaultdict(list)
    for told in record.typed(Overdue, attempt):
        if ending := ranks.get(told.data.rank):
            later = (time for time in resumed[ending.rank] if time > told.time)
            ended = min(later, default=math.inf) + ending.clock_offset
            began = told.time - told.data.idle_seconds + ending.clock_offset
            if ended + _ABORT_SECONDS >= (ending.exit_time or math.inf):
                found[ending.rank].append(_Standstill(told.data, began, ended))
    return found


def _timed_out_at(standstill: _Standstill, ending: Ending) -> float | None:
    """Returns a time only if a call was open for the whole of the timeout."""
    seen = standstill.told.state.snapshot
    counts = seen.collectives if seen else None
    if not (counts and counts.completed < counts.enqueued and ending.timeout_seconds):
        return None
    deadline = standstill.began + ending.timeout_seconds
    return deadline if deadline <= standstill.ended else None
