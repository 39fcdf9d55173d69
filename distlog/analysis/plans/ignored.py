"""Judges constraints by the plan that came out, since a script's enumerator may ignore them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from distlog.analysis.plans.shapes import SourcedPlan, Table
from distlog.analysis.wording import count, number
from distlog.events.sharding import UVM_CACHING, PlannerCall

BY_COLUMNS = ("column_wise", "table_column_wise", "grid_shard")
COLUMNS_STEP = 4  # FBGEMM's kernels take widths that are multiples of this
_DEFAULT_MIN_PARTITION = 128
_ROUNDING = 1e-3


class Ignored(NamedTuple):
    table: str
    field: str
    value: Any
    outcome: str  # what the table is in the plan

    @property
    def text(self) -> str:
        return f"{self.field}={self.value} was ignored: {self.table} {self.outcome}"


def piece_width(dim: int, min_partition: int | None) -> int:
    """Returns the width of the pieces into which TorchRec cuts a column-wise table."""
    widths = range(min_partition or _DEFAULT_MIN_PARTITION, dim)
    return next((w for w in widths if dim % w == 0 and w % COLUMNS_STEP == 0), dim)


def of_table(constraints: Mapping[str, Any], table: Table) -> Iterator[Ignored]:
    types, kernels = constraints.get("sharding_types"), constraints.get("compute_kernels")
    least, width = constraints.get("min_partition"), table.shards[0].sizes[1]
    if types and table.sharding_type not in types:
        yield Ignored(table.name, "sharding_types", types, f"is {table.sharding_type}")
    elif least and table.sharding_type in BY_COLUMNS and width != piece_width(table.dim, least):
        outcome = f"has {count(table.dim // width, 'piece')} of {width} columns"
        yield Ignored(table.name, "min_partition", least, outcome)
    # TorchRec's own proposer takes the cache from a table that fits whole.
    has_lost_cache = UVM_CACHING in (kernels or ()) and table.compute_kernel == "fused"
    if kernels and table.compute_kernel not in kernels and not has_lost_cache:
        outcome = f"has the kernel {table.compute_kernel}"
        yield Ignored(table.name, "compute_kernels", kernels, outcome)
    factors, assumed = constraints.get("pooling_factors"), table.assumed_ids_per_sample
    if factors and assumed and not math.isclose(sum(factors), assumed, rel_tol=_ROUNDING):
        outcome = f"was planned with a pooling factor of {number(assumed)}"
        yield Ignored(table.name, "pooling_factors", factors, outcome)


def of_plan(sourced: SourcedPlan) -> list[Ignored]:
    constraints = sourced.call.constraints if sourced.call else {}
    tables = sourced.plan.tables
    return [one for table in tables for one in of_table(constraints.get(table.name, {}), table)]


def asked_for(sourced: SourcedPlan) -> dict[str, dict[str, Any]]:
    """Returns the constraints without the sharding types that only keep the script's replicas."""
    constraints = sourced.call.constraints if sourced.call else {}
    if not (given := sourced.given):
        return constraints
    typed = {name for name, advice in given.file.tables.items() if advice.sharding_types}
    typed |= {name for name, fields in given.of_script.items() if fields.get("sharding_types")}
    return {
        name: {k: v for k, v in fields.items() if k != "sharding_types" or name in typed}
        for name, fields in constraints.items()
    }


def own_enumerator(call: PlannerCall | None) -> str | None:
    """Returns the name of the enumerator, where it is not TorchRec's."""
    used = call.enumerator if call else None
    return used.name if used and not used.module.startswith("torchrec.") else None
