"""Compares measured times with the planner's estimates, for `plan` and the report to show."""

import collections
from typing import NamedTuple

from distlog.analysis.plans.shapes import Plan, Table, total
from distlog.analysis.plans.step_cost import step_cost
from distlog.analysis.wording import number
from distlog.events import lookup_times as terms

TERMS = {
    "lookups": terms.FORWARD,
    "backward": terms.BACKWARD,
    "ids out": terms.ID_EXCHANGE,
    "embeddings back": terms.FORWARD_EXCHANGE,
    "gradients out": terms.BACKWARD_EXCHANGE,
}
_LOOKUP_TERMS = (terms.FORWARD, terms.BACKWARD)
RANKS_NOTE = (
    "The backward pass includes the fused optimizer. The last three columns are all-to-alls, and"
    " include the wait for slower ranks."
)
APPORTIONED_NOTE = (
    "Tables that share a kernel are timed together, and the kernel's time is apportioned by their"
    " ids and widths."
)


class Timed(NamedTuple):
    measured_ms: float | None
    estimated_ms: float | None

    @property
    def text(self) -> str:
        if self.measured_ms is None:
            return ""
        estimate = f" ({_short(self.estimated_ms)})" if self.estimated_ms else ""
        return _short(self.measured_ms) + estimate


class TableTime(NamedTuple):
    table: Table
    ms: float  # of its lookups and backward pass, summed over its shards
    estimated_ms: float | None
    share: float  # of all the tables' time

    @property
    def source(self) -> str:
        return "apportioned" if self.table.is_apportioned else "measured"


def _short(ms: float) -> str:
    return "<0.001" if 0 < ms < 0.001 else number(round(ms, 3))


def of_ranks(plan: Plan) -> list[tuple[int, list[Timed]]]:
    """Lists the timed ranks, the slowest lookups first, each with its `TERMS`."""
    estimates: dict[tuple[int, str], float] = collections.defaultdict(float)
    for table in plan.tables:
        for shard in table.shards:
            for term, ms in (shard.estimated_terms_ms or {}).items():
                estimates[shard.rank, term] += ms
    timed = [rank for rank in plan.ranks if rank.measured_terms_ms]
    return [
        (
            rank.rank,
            [
                Timed(rank.measured_terms_ms.get(term), estimates.get((rank.rank, term)))
                for term in TERMS.values()
            ],
        )
        for rank in sorted(timed, key=lambda rank: -(rank.lookup_ms or 0))
    ]


def of_tables(plan: Plan) -> list[TableTime]:
    """Lists the timed tables, the slowest first."""
    whole_ms, found = total(plan.ranks, "lookup_ms"), []
    for table in plan.tables:
        if whole_ms and (ms := total(table.shards, "lookup_ms")) is not None:
            by_shard = (shard.estimated_terms_ms or {} for shard in table.shards)
            estimate = sum(of.get(term, 0) for of in by_shard for term in _LOOKUP_TERMS)
            found.append(TableTime(table, ms, estimate or None, ms / whole_ms))
    return sorted(found, key=lambda one: -one.ms)


def title(plan: Plan) -> str:
    clock = "the host's clock" if plan.device == "cpu" else "CUDA events"
    estimated = any(rank.estimated_ms for rank in plan.ranks)
    return f"Milliseconds a step, measured by {clock}" + (
        " (the planner's estimates are in brackets)" if estimated else ""
    )


def summary(plan: Plan) -> str:
    cost = step_cost(plan)
    return cost.text if cost else ""
