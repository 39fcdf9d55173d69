"""Draws the plan as a map of tables by ranks."""

import collections
import math
from collections.abc import Callable
from typing import Any

import msgspec

from distlog.analysis.plans.shapes import Plan, Shard, Table
from distlog.analysis.wording import count, number, size
from distlog.events.ranks import format_ranks
from distlog.report.blocks import Block

MOST_ROWS, _MOST_COLUMNS, _MOST_LABELS = 30, 64, 8
_HUES = ("table_wise", "row_wise", "column_wise", "data_parallel", "table_row_wise")


class Spot(msgspec.Struct):
    text: str
    strength: float  # from 0 to 1


class MapRow(msgspec.Struct):
    name: str
    sharding_type: str
    spots: list[Spot | None]


class MapLayer(msgspec.Struct):
    name: str
    lines: list[MapRow]


class Map(Block):
    columns: list[str]  # the ranks of each
    labels: list[tuple[int, int]]  # a first rank, and how many columns it stands over
    hues: dict[str, int]
    layers: list[MapLayer]
    caption: str


_Measure = tuple[str, Callable[[Shard], float | None], Callable[[Any], str]]
_MEASURES: tuple[_Measure, ...] = (
    ("Allocated", lambda shard: shard.allocated_bytes, size),
    ("Estimated size", lambda shard: shard.estimated_bytes, size),
    ("Lookups", lambda shard: shard.lookups, number),
    ("Estimated time", lambda shard: shard.estimated_ms, lambda ms: f"{number(ms)} ms"),
)
_VALUES: _Measure = ("Values", lambda shard: shard.sizes[0] * shard.sizes[1], number)


def build(plan: Plan, names: dict[tuple[str, str], str]) -> tuple[Map, list[str]]:
    """Returns the map, and sentences about what it leaves out."""
    ranks = max(plan.world_size, plan.ranks[-1].rank + 1)
    width = math.ceil(ranks / _MOST_COLUMNS)
    columns = [format_ranks(range(at, min(at + width, ranks))) for at in range(0, ranks, width)]
    span = 1 if len(columns) <= 2 * _MOST_LABELS else math.ceil(len(columns) / _MOST_LABELS)
    labels = [(at * width, min(span, len(columns) - at)) for at in range(0, len(columns), span)]
    layers = [_layer(plan, names, measure, width, len(columns)) for measure in _MEASURES]
    if not any(layers):  # built by hand, and the job failed before it was allocated
        layers = [_layer(plan, names, _VALUES, width, len(columns))]
    kinds = sorted({table.sharding_type for table in plan.tables})
    hues = {kind: 1 + (_HUES.index(kind) if kind in _HUES else len(_HUES)) for kind in kinds}
    caption, left_out = "A stronger colour is a larger amount.", []
    if width > 1:
        caption += f" A column is {width} ranks, and shows the highest of them."
    if len(plan.tables) > MOST_ROWS:
        left_out.append(
            f"The map has a row for the {MOST_ROWS} heaviest of {count(len(plan.tables), 'table')},"
            " and adds up the rest by sharding type."
        )
    return Map(columns, labels, hues, list(filter(None, layers)), caption), left_out


def _layer(
    plan: Plan, names: dict[tuple[str, str], str], measure: _Measure, width: int, columns: int
) -> MapLayer | None:
    title, read, show = measure
    totals = {table.key: sum(read(shard) or 0 for shard in table.shards) for table in plan.tables}
    if not any(totals.values()):
        return None
    tables = sorted(plan.tables, key=lambda table: -totals[table.key])
    groups = [(names[table.key], [table]) for table in tables[:MOST_ROWS]]
    rest = collections.defaultdict(list)
    for table in tables[MOST_ROWS:]:
        rest[table.sharding_type].append(table)
    groups += [(count(len(others), "other table"), others) for others in rest.values()]
    peaks = [_peaks(members, read, width) for _, members in groups]
    # The summed rows would wash out the others.
    top = max((value or 0 for row in peaks[:MOST_ROWS] for value in row.values()), default=0)
    lines = []
    for (name, members), row in zip(groups, peaks, strict=True):
        scale = max(top, *(value or 0 for value in row.values()), 0)
        spots = {
            column: Spot("?" if v is None else show(v), round(math.sqrt((v or 0) / scale), 2))
            for column, v in row.items()
        }
        lines.append(MapRow(name, members[0].sharding_type, [spots.get(c) for c in range(columns)]))
    return MapLayer(title, lines)


def _peaks(
    tables: list[Table], read: Callable[[Shard], float | None], width: int
) -> dict[int, float | None]:
    """Returns each column's largest total of one rank. None stands for unmeasured shards."""
    by_rank: dict[int, float | None] = {}
    for shard in (shard for table in tables for shard in table.shards):
        before, value = by_rank.get(shard.rank), read(shard)
        by_rank[shard.rank] = before if value is None else (before or 0) + value
    in_order = sorted(by_rank.items(), key=lambda item: -1 if item[1] is None else item[1])
    return {rank // width: value for rank, value in in_order}
