"""Finds the tables that are too busy to stay whole, and the constraint that cuts each one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from distlog.analysis.plans import ignored
from distlog.analysis.plans.ignored import COLUMNS_STEP
from distlog.analysis.plans.replication import copies
from distlog.analysis.plans.shapes import Plan, SourcedPlan, Table
from distlog.analysis.plans.why import candidates_by_key
from distlog.events.sharding import DATA_PARALLEL

COLUMN_WISE = "column_wise"
_ROUNDING = 1.001  # so that a shard exactly at the limit is not taken to be above it


class ColumnSplit(NamedTuple):
    table: Table
    # Without it the planner leaves whole what is narrower than its default block of 128.
    min_partition: int
    forbidden_by: str  # the script's own constraint that rules it out
    is_an_option: bool  # the planner could have cut the table as finely, and did not

    @property
    def pieces(self) -> int:
        return self.table.dim // self.min_partition

    @property
    def fields(self) -> dict[str, Any]:
        return {"sharding_types": [COLUMN_WISE], "min_partition": self.min_partition}

    @property
    def source(self) -> str:
        given = ", ".join(f"{name}={value}" for name, value in self.fields.items())
        return f"{self.table.name!r}: ParameterConstraints({given})"


def splits(recorded: SourcedPlan, plan: Plan, largest_share: float) -> list[ColumnSplit]:
    """Proposes a cut for each table with a shard above `largest_share` of a rank's mean lookups."""
    limit = largest_share * sum(table.lookups for table in plan.tables) / len(plan.ranks)
    busy = [
        table
        for table in plan.tables
        if table.sharding_type != DATA_PARALLEL
        and max(shard.lookups or 0 for shard in table.shards) > limit * _ROUNDING
    ]
    busy.sort(key=lambda table: -table.lookups)
    return list(_cut(recorded, busy, limit, len(plan.ranks))) if busy else []


def _cut(
    recorded: SourcedPlan, tables: list[Table], limit: float, ranks: int
) -> Iterator[ColumnSplit]:
    offers = candidates_by_key(recorded.call) if recorded.call else {}
    # An enumerator that has ignored the request for one cut would ignore the next.
    if any(map(_asks_for_a_cut, ignored.of_plan(recorded))):
        return
    for table in tables:
        offer, config = offers.get(table.key), recorded.configs.get(table.key)
        if (offer and COLUMN_WISE not in offer.offered) or (config and config.remapped_by == "zch"):
            continue
        most_pieces, lookups = ranks // copies(table), table.lookups / copies(table)
        widths = [
            width
            for width in range(COLUMNS_STEP, min(s.sizes[1] for s in table.shards), COLUMNS_STEP)
            if table.dim % width == 0 and table.dim // width <= most_pieces
        ]
        if not widths:
            continue
        enough = [width for width in widths if lookups * width / table.dim <= limit * _ROUNDING]
        width = max(enough, default=widths[0])
        counts = (
            [o.shard_count for o in offer.options if o.sharding_type == COLUMN_WISE]
            if offer
            else []
        )
        forbidden_by = _forbidden_by(recorded.constraints_of_script.get(table.name, {}), width)
        yield ColumnSplit(table, width, forbidden_by, max(counts, default=1) >= table.dim // width)


def _asks_for_a_cut(constraint: ignored.Ignored) -> bool:
    return constraint.field == "min_partition" or constraint.value == [COLUMN_WISE]


def _forbidden_by(constraints: dict[str, Any], width: int) -> str:
    if COLUMN_WISE not in (constraints.get("sharding_types") or [COLUMN_WISE]):
        return f"sharding_types={constraints['sharding_types']}"
    if constraints.get("min_partition", width) != width:
        return f"min_partition={constraints['min_partition']}"
    return ""
