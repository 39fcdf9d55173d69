"""Tells under which plans a run's checkpoints still load.

The rules come from resuming real jobs, which `tests/replan/test_resuming.py` repeats.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from distlog.analysis.plans.ignored import BY_COLUMNS, piece_width
from distlog.analysis.plans.shapes import Plan, SourcedPlan, Table
from distlog.analysis.record import Record
from distlog.analysis.timing.checkpoints import Transfer, transfers
from distlog.analysis.wording import count
from distlog.events.ranks import name_ranks
from distlog.events.sharding import DATA_PARALLEL
from distlog.events.timing import NO_WEIGHTS

_STATELESS = ("exact_sgd", "none")
# Their state has the weights' shape. Any other may have a value for each row of each piece.
_SHAPED_LIKE_WEIGHTS = (*_STATELESS, "exact_adagrad", "adam", "lamb", "lars_sgd")
_LEAST_BYTES_A_ROW = 4  # a smaller file holds neither a rank's tables nor their optimizer's state


class Checkpoints(NamedTuple):
    """The checkpoints of a run, with the plan under which they were saved or loaded."""

    sourced: SourcedPlan
    is_per_rank: bool  # each rank has a file of its own shards, which nothing can reshard

    def obstacles(self, plan: Plan) -> list[str]:
        """Says why they would not load under `plan`. The list is empty if they would."""
        before = self.sourced.plan
        if plan.error:
            return []
        if self.is_per_rank and plan.world_size != before.world_size:
            return [f"they have a separate file for each of {count(before.world_size, 'rank')}"]
        # A name alone matches too, since shard() is not told the path of its module.
        after = {key: table for table in plan.tables for key in (("", table.name), table.key)}
        pairs = [(old, after[old.key]) for old in before.tables if old.key in after]
        found = [reason for old, new in pairs if (reason := self._obstacle(old, new))]
        return found or list(self._empty_ranks(plan))

    def cutting_obstacle(self, table: Table) -> str:
        """Says why a table must keep its number of column-wise pieces, if it must."""
        config = self.sourced.configs.get(table.key)
        if table.sharding_type == DATA_PARALLEL:
            return ""
        if self.is_per_rank:
            return f"each rank's file holds the shards of {table.name} that the rank has now"
        if config and config.remapped_by:
            return f"{config.remapped_by.upper()} keeps a state for each shard of {table.name}"
        if table.optimizer not in _SHAPED_LIKE_WEIGHTS:
            optimizer = table.optimizer or "its optimizer"
            return f"{optimizer} keeps a state for each column-wise piece of {table.name}"
        return ""

    def uncuttable(self) -> list[Table]:
        return [table for table in self.sourced.plan.tables if self.cutting_obstacle(table)]

    def keeping_cuts(
        self, table: Table, given: dict[str, Any], offered: list[str] | None
    ) -> dict[str, Any]:
        """Returns the least that must be added to the constraints `given` to keep its pieces."""
        width, least = table.shards[0].sizes[1], given.get("min_partition")
        fields: dict[str, Any] = {}
        types = given.get("sharding_types") or offered or ["table_wise", *BY_COLUMNS]
        is_other_width = piece_width(table.dim, least) != width
        if width < table.dim or self._is_remapped(table):
            fields["sharding_types"] = [table.sharding_type]
            if is_other_width and table.sharding_type in BY_COLUMNS:
                fields["min_partition"] = width
        elif is_other_width and set(types) & set(BY_COLUMNS):
            whole = [kind for kind in types if kind not in BY_COLUMNS]
            # A file cannot replace the script's own min_partition.
            fields = {"sharding_types": whole} if least and whole else {"min_partition": width}
        return fields

    def _is_remapped(self, table: Table) -> bool:
        config = self.sourced.configs.get(table.key)
        return bool(config and config.remapped_by)

    def _obstacle(self, old: Table, new: Table) -> str:
        if (old.sharding_type == DATA_PARALLEL) != (new.sharding_type == DATA_PARALLEL):
            return f"a move to or from data_parallel changes the optimizer of {old.name}"
        if self.is_per_rank:
            # Two pieces that swap ranks load with no error, and with each other's weights.
            is_same = _held(old) == _held(new)
        elif self._is_remapped(old):
            is_same = _cuts(old) == _cuts(new)
        else:
            is_same = old.shards[0].sizes[1] == new.shards[0].sizes[1]
        return "" if is_same else self.cutting_obstacle(old)

    def _empty_ranks(self, plan: Plan) -> Iterator[str]:
        """torch takes a rank's empty optimizer state for a key that the checkpoint lacks."""
        before = self.sourced.plan
        stateful = {t.name for t in _sharded(before) if t.optimizer not in _STATELESS}

        def without_state(of: Plan) -> set[int]:
            holders = {s.rank for t in of.tables if t.name in stateful for s in t.shards}
            return set(range(of.world_size)) - holders

        if not without_state(before) and (empty := without_state(plan)):
            yield f"{name_ranks(empty)} would have an empty optimizer state, which torch rejects"


def checkpoints(record: Record, sourced: SourcedPlan) -> Checkpoints | None:
    """Returns None for a run that neither saved nor loaded anything that may hold its tables."""
    rows = collections.Counter[int]()
    for table in _sharded(sourced.plan):
        for shard in table.shards:
            rows[shard.rank] += shard.sizes[0]
    all_rows = sum(table.rows for table in sourced.plan.tables)
    found = [t for t in record.derived(transfers) if _may_hold(t, rows[t.rank] or all_rows)]
    if not found:
        return None
    paths = collections.defaultdict(set)
    for one in found:
        if not one.is_folder:
            paths[one.rank].add(one.path)
    # A file that one of several ranks writes, or that all of them read, holds whole tables.
    is_per_rank = bool(paths) and (sourced.plan.world_size == 1 or _has_several_owners(paths))
    return Checkpoints(sourced, is_per_rank)


def _has_several_owners(paths: dict[int, set[str]]) -> bool:
    """Tells whether two ranks or more each have a file that not all of the ranks use."""
    shared = set.intersection(*paths.values())
    return sum(bool(of_rank - shared) for of_rank in paths.values()) > 1


def _may_hold(transfer: Transfer, rows: int) -> bool:
    if transfer.is_folder:
        return True
    is_too_small = (transfer.size_bytes or float("inf")) < rows * _LEAST_BYTES_A_ROW
    return transfer.is_state and transfer.holds != NO_WEIGHTS and not is_too_small


def _sharded(plan: Plan) -> list[Table]:
    return [table for table in plan.tables if table.sharding_type != DATA_PARALLEL]


def _cuts(table: Table) -> list[list[int]]:
    return sorted(shard.offsets for shard in table.shards)


def _held(table: Table) -> list[tuple[list[int], int]]:
    return sorted((shard.offsets, shard.rank) for shard in table.shards)
