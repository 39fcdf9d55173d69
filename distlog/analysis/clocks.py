"""What to add to a rank's times to get the time on rank 0's node."""

import collections

from distlog.analysis.record import Record
from distlog.events.job import Clock, Node


class ClockOffsets:
    """Takes events as they arrive, so that it also serves while the job runs."""

    def __init__(self) -> None:
        self._told: dict[int, dict[int, float]] = collections.defaultdict(dict)

    def add(self, attempt: int, event: Clock | Node) -> None:
        if isinstance(event, Clock):
            self._told[attempt] |= dict.fromkeys(event.ranks, event.offset_us / 1e6)
        elif event.node == 0:  # an elastic job may have moved these ranks there
            self._told[attempt] |= dict.fromkeys(event.ranks, 0.0)

    def seconds(self, attempt: int, rank: int | None) -> float:
        """An offset holds over restarts, until another is measured."""
        for number in sorted(self._told, reverse=True):
            if number <= attempt and rank in self._told[number]:
                return self._told[number][rank]
        return 0.0


def clock_offsets(record: Record) -> ClockOffsets:
    offsets = ClockOffsets()
    for node in record.typed(Node):
        offsets.add(node.attempt, node.data)
    for clock in record.typed(Clock):
        offsets.add(clock.attempt, clock.data)
    return offsets
