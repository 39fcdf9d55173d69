"""Predicts each rank's lookups under a new plan, and their time, from what was measured."""

import functools
from collections.abc import Mapping

import numpy as np

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.shapes import Shard, Table, rank_totals
from distlog.analysis.plans.step_cost import add_expected_lookup_ms
from distlog.analysis.plans.traffic import set_lookups
from distlog.analysis.training.ids import TableIds
from distlog.events.sharding import ROW_WISE

_Spread = tuple[list[float], list[float]]  # shares of the rows, and of the lookups below each


def add_lookups(
    sourced: SourcedPlan, source: SourcedPlan, ids: Mapping[str, TableIds]
) -> list[str]:
    """Returns the row-wise tables whose ids had to be taken as evenly spread."""
    plan, recorded, guessed = sourced.plan, source.plan, []
    measured = {table.key: table for table in recorded.tables}
    changed = plan.batch_size != recorded.batch_size
    samples = (plan.batch_size if changed else recorded.measured_batch_size) or 0
    plan.measured_batch_size = None if changed else recorded.measured_batch_size
    for table in plan.tables:
        old = measured.get(table.key) or measured.get(("", table.name))
        if not (old and old.ids_per_sample):
            continue
        table.ids_per_sample = old.ids_per_sample
        if old.batch_sizes:
            growth = samples / (recorded.measured_batch_size or samples)
            table.batch_sizes = {f: bags * growth for f, bags in old.batch_sizes.items()}
        bags = table.batch_sizes or {}
        sent = {f: each * bags.get(f, samples) for f, each in old.ids_per_sample.items()}
        spread = _spread(old, table, ids.get(table.name))
        if not spread and table.sharding_type in ROW_WISE and len(table.shards) > 1:
            guessed.append(table.name)
        reaching = functools.partial(_reaching, table, spread or ([0, 1], [0, 1]))
        set_lookups(table, plan.world_size, sent, {}, reaching)
    add_expected_lookup_ms(sourced, source)
    plan.ranks = rank_totals(plan, sourced.call)
    return guessed


def _first_rows(table: Table) -> list[int]:
    return sorted({shard.offsets[0] for shard in table.shards})


def _spread(old: Table, new: Table, ids: TableIds | None) -> _Spread | None:
    """Says how lookups spread over rows: by measured shards if the cuts stay, else by profile."""
    was_measured = old.sharding_type in ROW_WISE and old.lookups and len(_first_rows(old)) > 1
    if ids and ids.row_blocks and not (was_measured and _first_rows(old) == _first_rows(new)):
        edges = np.linspace(0, 1, len(ids.row_blocks) + 1).tolist()
        return edges, [0, *np.cumsum(ids.row_blocks).tolist()]
    if not was_measured:
        return None
    by_first_row = dict.fromkeys(_first_rows(old), 0.0)
    for shard in old.shards:
        by_first_row[shard.offsets[0]] += (shard.lookups or 0) / old.lookups
    below = np.cumsum([*by_first_row.values()]).tolist()
    return [*(row / old.rows for row in by_first_row), 1], [0, *below]


def _reaching(table: Table, spread: _Spread, shard: Shard, everyones: float) -> float:
    ends = (shard.offsets[0] / table.rows, (shard.offsets[0] + shard.sizes[0]) / table.rows)
    below_start, below_end = np.interp(ends, *spread).tolist()
    return float(everyones * (below_end - below_start))
