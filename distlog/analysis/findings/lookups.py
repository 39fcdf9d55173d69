"""pooling_mismatch and imbalance: the lookups are not where the planner expected them."""

from collections.abc import Iterator

from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import Plan, SourcedPlan, plans_in_use
from distlog.analysis.plans.balance import Skew, avoidable_skew
from distlog.analysis.plans.shapes import Table, total
from distlog.analysis.record import Record
from distlog.analysis.wording import listing, number
from distlog.events.ranks import name_ranks

_OFF, _FAR_OFF = 1.5, 4.0  # measured ids a sample against the assumed, either way


def _measured(table: Table) -> float:
    return sum((table.ids_per_sample or {}).values())


def _off_by(table: Table) -> float:
    if table.ids_per_sample is None or not table.assumed_ids_per_sample:
        return 1.0
    ratio = max(_measured(table), 0.1) / max(table.assumed_ids_per_sample, 0.1)
    return max(ratio, 1 / ratio)


def find(record: Record) -> Iterator[Finding]:
    for sourced in plans_in_use(record):
        yield from _of_plan(sourced)


def _of_plan(sourced: SourcedPlan) -> Iterator[Finding]:
    if sourced.plan.measured_batch_size is None:
        return
    plan, skew = sourced.plan, avoidable_skew(sourced)
    wrong = [table for table in plan.tables if _off_by(table) >= _OFF]
    wrong.sort(key=lambda t: abs(_measured(t) - (t.assumed_ids_per_sample or 0)), reverse=True)
    # Factors that are all wrong alike leave the balance as it was.
    scales = [
        _measured(t) / t.assumed_ids_per_sample for t in plan.tables if t.assumed_ids_per_sample
    ]
    is_cause = bool(skew and wrong and max(scales) > min(scales) * _OFF)
    if is_cause or any(_off_by(table) >= _FAR_OFF for table in wrong):
        yield _pooling(plan, wrong, skew if is_cause else None)
    if skew:
        yield _imbalance(plan, skew, is_cause)


def _skew_text(skew: Skew) -> str:
    return (
        f"{name_ranks(skew.busiest)} {'serves' if len(skew.busiest) == 1 else 'serve'}"
        f" {skew.now:.2f} times the mean lookups, where {skew.possible:.2f} is possible"
    )


def _pooling(plan: Plan, wrong: list[Table], skew: Skew | None) -> Finding:
    first = wrong[0]
    factors = [round(ids, 2) for ids in (first.ids_per_sample or {}).values()]
    others = f"; it was also wrong about {listing(t.name for t in wrong[1:])}" if wrong[1:] else ""
    effect = f"So {_skew_text(skew)}." if skew else "No clearly better placement follows from it."
    return Finding(
        code="pooling_mismatch",
        severity=WARNING if skew else NOTE,
        ranks=skew.busiest if skew else [],
        tables=[table.name for table in wrong],
        attempt=plan.attempt,
        summary=f"{first.name} gets {number(_measured(first))} ids a sample where the planner"
        f" assumed {number(first.assumed_ids_per_sample)}{others}. {effect}",
        evidence=[
            f"{table.name}: {number(_measured(table))} measured,"
            f" {number(table.assumed_ids_per_sample)} assumed, on"
            f" {name_ranks(shard.rank for shard in table.shards)}."
            for table in wrong[:6]
        ],
        advice=f"Tell the planner, as in {first.name!r}: ParameterConstraints(pooling_factors="
        f"{factors}). `distlog replan --observed` prints this for every table.",
    )


def _imbalance(plan: Plan, skew: Skew, explained: bool) -> Finding:
    busiest = next(rank for rank in plan.ranks if rank.rank == skew.busiest[0])
    held = {
        table.name: total([s for s in table.shards if s.rank == busiest.rank], "lookups") or 0
        for table in plan.tables
    }
    top = sorted(filter(held.get, held), key=held.__getitem__, reverse=True)[:5]
    mean = total(plan.ranks, "lookups") / len(plan.ranks)
    idlest = min(plan.ranks, key=lambda rank: rank.lookups or 0)
    mover = top[1] if len(top) > 1 else top[0]
    advice = (
        f"Move a table, as in {mover!r}: table_wise(rank={idlest.rank}), or let `distlog replan"
        " --observed` find a plan."
    )
    if plan.partitioner:
        advice = (
            f"Let the planner split {top[0]!r}: ParameterConstraints(sharding_types=["
            f"{'column_wise' if plan.device == 'cpu' else 'row_wise'!r}]), or see what `distlog"
            " replan --observed` finds."
        )
    return Finding(
        code="imbalance",
        severity=NOTE if explained else WARNING,
        ranks=skew.busiest,
        tables=top,
        attempt=plan.attempt,
        summary=f"{_skew_text(skew)}.",
        evidence=[
            f"Rank {busiest.rank} serves {number(busiest.lookups)} lookups a step, and the mean is"
            f" {number(mean)}. Most are for {listing(f'{n} ({number(held[n])})' for n in top)}."
        ],
        advice="Mend the pooling factors first." if explained else advice,
    )


CHECK = Check(
    Stage.SPEED,
    find,
    {
        "pooling_mismatch": ("torchrec.planner", "torchrec.sharding", "torchrec.inputs"),
        "imbalance": ("torchrec.sharding", "torchrec.inputs"),
    },
)
