"""memory_underestimated: the tables hold more than the planner counted."""

from collections.abc import Iterator

from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import SourcedPlan, plans_in_use
from distlog.analysis.plans.shapes import RankTotal, Table, of_rank, on_device, total
from distlog.analysis.record import Record
from distlog.analysis.wording import listing, size

_MARGIN = 1.1  # the estimate is usually within 1%
_TIGHT = 0.9  # above this share of their room, the tables may soon not fit
_WORTH_A_NOTE_BYTES = 1 << 20  # a smaller excess matters on no device
# What to tell the planner for each of FBGEMM's optimizers, so that it counts as much state.
OPTIMIZER_CLASSES = {
    "exact_sgd": "torch.optim.SGD",
    "exact_adagrad": "torch.optim.Adagrad",
    "exact_row_wise_adagrad": "torchrec.optim.RowWiseAdagrad",
    "adam": "torch.optim.Adam",
    "lamb": "torchrec.optim.LAMB",
    "lars_sgd": "torchrec.optim.LarsSGD",
    "partial_row_wise_adam": "torchrec.optim.PartialRowWiseAdam",
    "partial_row_wise_lamb": "torchrec.optim.PartialRowWiseLAMB",
}


def _excess(table: Table) -> int:
    known = [shard for shard in table.shards if shard.allocated_bytes and shard.estimated_bytes]
    return (total(known, "allocated_bytes") or 0) - (total(known, "estimated_bytes") or 0)


def _room(sourced: SourcedPlan, rank: RankTotal) -> int:
    """Returns the bytes that the planner had for tables, less whatever the real device lacks."""
    assert sourced.call and rank.capacity_bytes is not None
    available = sourced.call.reservation.available if sourced.call.reservation else []
    left = on_device(of_rank(available, rank.rank), sourced.plan.device) if available else None
    lacking = max(rank.capacity_bytes - (rank.device_memory_bytes or rank.capacity_bytes), 0)
    if left is None:
        return rank.capacity_bytes - lacking
    return int(left * (1 - lacking / max(rank.capacity_bytes, 1)))


def find(record: Record) -> Iterator[Finding]:
    for sourced in plans_in_use(record):
        yield from _of_plan(sourced)


def _of_plan(sourced: SourcedPlan) -> Iterator[Finding]:
    if not sourced.call or not sourced.call.topology:
        return
    over = [
        rank
        for rank in sourced.plan.ranks
        if rank.estimated_bytes and (rank.allocated_bytes or 0) > rank.estimated_bytes * _MARGIN
    ]
    tables = [
        t for t in sourced.plan.tables if _excess(t) > 0 and total(t.shards, "estimated_bytes")
    ]
    tables.sort(key=_excess, reverse=True)
    tight = [r for r in over if (r.allocated_device_bytes or 0) > _room(sourced, r) * _TIGHT]
    if not over or not (tight or sum(map(_excess, tables)) > _WORTH_A_NOTE_BYTES):
        return
    worst = max(tight or over, key=lambda rank: rank.allocated_device_bytes or 0)
    ratio = (worst.allocated_bytes or 0) / (worst.estimated_bytes or 1)
    yield Finding(
        code="memory_underestimated",
        severity=WARNING if tight else NOTE,
        ranks=[rank.rank for rank in tight or over],
        tables=[table.name for table in tables],
        attempt=sourced.plan.attempt,
        summary=f"the tables on rank {worst.rank} take {size(worst.allocated_bytes)}, {ratio:.2f}"
        f" times the planner's {size(worst.estimated_bytes)}. The rank has"
        f" {size(_room(sourced, worst))} for tables.",
        evidence=[_evidence(table) for table in tables[:5]],
        advice=_advice(sourced, tables, worst),
    )


def _evidence(table: Table) -> str:
    state, itep = (total(table.shards, field) for field in ("optimizer_bytes", "itep_bytes"))
    parts = []
    if state:
        parts.append(f"{size(state)} is the state of {table.optimizer}")
    if itep:
        parts.append(f"{size(itep)} is ITEP's buffers")
    allocated, estimated = (total(table.shards, f) for f in ("allocated_bytes", "estimated_bytes"))
    detail = f"; {listing(parts)}" if parts else ""
    return f"{table.name}: {size(allocated)} allocated, {size(estimated)} estimated{detail}."


def _advice(sourced: SourcedPlan, tables: list[Table], worst: RankTotal) -> str:
    lines = []
    unseen = [
        table
        for table in tables
        if total(table.shards, "optimizer_bytes") and not sourced.configs[table.key].optimizer
    ]
    if unseen:
        table = unseen[0]
        optimizer = OPTIMIZER_CLASSES.get(table.optimizer or "", "torch.optim.Adagrad")
        module = ".".join(filter(None, ["model", table.module]))
        lines.append(
            "The planner does not see an optimizer in fused_params. Before planning, call"
            f" torch.distributed.optim._apply_optimizer_in_backward({optimizer},"
            f' {module}.parameters(), {{"lr": {table.learning_rate}}}).'
        )
    if worst.itep_bytes or not unseen:
        missed = (worst.allocated_bytes or 0) - (worst.estimated_bytes or 0)
        cap = "ddr_cap" if sourced.plan.device == "cpu" else "hbm_cap"
        left = max((worst.capacity_bytes or 0) - (worst.itep_bytes or missed), 0)
        what = "ITEP's buffers" if worst.itep_bytes else "the extra bytes"
        lines.append(f"The planner cannot count {what}, so leave room: Topology({cap}={left:_}).")
    return " ".join(lines)


def _compared(record: Record) -> str:
    return f"each rank's shards of {counts.tables(record)} take about what the planner estimated"


_SCOPE = Scope((facts.planner_calls, facts.table_memory), _compared)
CHECK = Check(Stage.MEMORY, find, {"memory_underestimated": _SCOPE})
