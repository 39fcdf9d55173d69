"""Chooses the ranks whose details a page has room for."""

from collections.abc import Sequence

from distlog.analysis.findings import diagnose
from distlog.analysis.record import Record

_OF_A_FINDING = 4


def at_fault(record: Record, attempt: int | None = None) -> list[int]:
    """Returns a few ranks of each finding, those of the root cause first."""
    findings = (finding for finding in diagnose(record) if attempt in (None, finding.attempt))
    return list(dict.fromkeys(r for finding in findings for r in finding.ranks[:_OF_A_FINDING]))


def chosen_ranks(record: Record, most: int, first: Sequence[int] = ()) -> list[int]:
    """Picks `first`, then the ranks at fault, then the lowest. It returns [] if all ranks fit."""
    if max(attempt.world_size for attempt in record.manifest.attempts) <= most:
        return []
    wanted = [*first[:_OF_A_FINDING], *at_fault(record), *range(most)]
    return sorted(list(dict.fromkeys(wanted))[:most])
