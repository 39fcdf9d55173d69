"""Shows the ranks' calls side by side, where they differ or some rank is behind."""

from distlog.analysis.collectives import folding, reading
from distlog.analysis.record import Record
from distlog.events.ranks import name_ranks
from distlog.report.blocks import Row, Section

_POSITIONS, _GROUPS, _COLUMNS = 10, 6, 4


def section(record: Record) -> Section:
    lead = "The calls around the first position at which the ranks differ, which is marked."
    made = Section("collectives", "Collectives", lead)
    if record.is_running:  # its ranks are never at one position
        return made
    differences = record.derived(reading.differences)
    attempt = max(differences, default=record.manifest.attempts[-1].number)
    groups = folding.fold(
        record.derived(reading.ledgers_of)[attempt], differences.get(attempt), _POSITIONS
    )
    differing = [group for group in groups if group.differs_at is not None]
    for group in differing[:_GROUPS]:
        sets = folding.columns(group, _COLUMNS)
        rows = [
            Row([(str(position), position), *cells], marked=position == group.differs_at)
            for position, cells in folding.side_by_side(group, sets)
        ]
        columns = ["Position", *(name_ranks(ranks).capitalize() for ranks in sets)]
        made.add_grid(group.title.capitalize(), columns, rows, command="distlog collectives --all")
    if len(differing) > _GROUPS:
        made.left_out.append("More groups differ. `distlog collectives --all` shows them.")
    return made
