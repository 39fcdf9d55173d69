"""Chooses the ranks whose details a page has room for."""

from collections.abc import Sequence

from distlog.analysis.findings import diagnose
from distlog.analysis.record import Record

_OF_A_FINDING = 4


def chosen_ranks(record: Record, most: int, first: Sequence[int] = ()) -> list[int]:
    """Picks `first`, then the ranks at fault, then the lowest. It returns [] if all ranks fit."""
    if max(attempt.world_size for attempt in record.manifest.attempts) <= most:
        return []
    blamed = [rank for finding in diagnose(record) for rank in finding.ranks[:_OF_A_FINDING]]
    return sorted(list(dict.fromkeys([*first[:_OF_A_FINDING], *blamed, *range(most)]))[:most])
