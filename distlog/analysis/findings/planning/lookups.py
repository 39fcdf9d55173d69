"""pooling_mismatch and imbalance: the lookups are not where the planner expected them."""

from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import counts, facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import Plan, SourcedPlan, plans_in_use
from distlog.analysis.plans.balance import Skew, avoidable_skew, gain_ms
from distlog.analysis.plans.replication import first_group
from distlog.analysis.plans.shapes import Table, total
from distlog.analysis.plans.step_cost import step_cost, unhindered_cost
from distlog.analysis.record import Record
from distlog.analysis.wording import agreeing, listing, number
from distlog.events.ranks import name_ranks

# These are ratios of measured to assumed ids per sample, either way round. The first can explain
# an imbalance, and the second is worth a note even without one.
_OFF, _FAR_OFF = 1.5, 4.0
_SHOWN_TABLES = 6
_REPLAN = "`distlog replan --observed --save FILE`"
_SPREAD = (
    "A row-wise shard is a block of consecutive ids, so planning it again changes nothing. Spread"
    " the ids by hashing or permuting them, or cut the table by columns: `distlog replan"
    " --observed` tries column_wise with a min_partition."
)


def _measured(table: Table) -> float:
    return sum((table.ids_per_sample or {}).values())


def _off_by(table: Table) -> float:
    if not _measured(table) or not table.assumed_ids_per_sample:
        return 1.0  # a table with no ids at all is not the planner's fault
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
    # Correct factors help only if the planner has an option with a better balance.
    planner_could = skew and not skew.uneven and all(s.is_an_option for s in skew.splits)
    is_cause = bool(planner_could and wrong and max(scales) > min(scales) * _OFF)
    if is_cause:
        yield _pooling(plan, wrong, skew)
        return
    if skew:
        yield _imbalance(plan, skew)
    if any(_off_by(table) >= _FAR_OFF for table in wrong):
        yield _pooling(plan, wrong, None)


class _Stakes(NamedTuple):
    """Says what a better balance would do for the step."""

    severity: str
    sentence: str  # for the summary
    evidence: str


def _stakes(plan: Plan, skew: Skew) -> _Stakes:
    cost, unhindered = step_cost(plan), unhindered_cost(plan)
    if not (cost and unhindered):
        return _Stakes(
            WARNING, "", "The lookups were not timed, so the gain in step time is unknown."
        )
    ms = min(gain_ms(plan, skew), cost.lookup_ms)
    saving = f"{number(round(ms, 2))} ms of a {number(cost.step_ms)} ms step"
    if unhindered != cost:
        saving = f"{number(round(ms, 2))} ms a step, on a host that is not busy"
    if unhindered.is_worth(ms):
        return _Stakes(WARNING, f" A better balance would save up to {saving}.", cost.text)
    gain = "only make the ranks wait longer" if cost.is_input_bound else f"save only {saving}"
    return _Stakes(NOTE, f" {unhindered.verdict}: a better balance would {gain}.", cost.text)


def _skew_text(skew: Skew) -> str:
    return (
        f"{agreeing(skew.busiest, 'serves', 'serve')}"
        f" {skew.now:.2f} times the mean lookups, where {skew.possible:.2f} is possible"
    )


def _pooling(plan: Plan, wrong: list[Table], skew: Skew | None) -> Finding:
    first = wrong[0]
    fields = ", ".join(f"{name}={value}" for name, value in first.measured_constraints.items())
    others = f"; it was also wrong about {listing(t.name for t in wrong[1:])}" if wrong[1:] else ""
    stakes = _stakes(plan, skew) if skew else None
    effect = "This alone does not unbalance the ranks."
    if skew and stakes:
        effect = f"So {_skew_text(skew)}.{stakes.sentence}"
    return Finding(
        code="pooling_mismatch",
        severity=stakes.severity if stakes else NOTE,
        ranks=skew.busiest if skew else [],
        tables=[table.name for table in wrong],
        attempt=plan.attempt,
        summary=f"{first.name} gets {number(_measured(first))} ids a sample, where the planner"
        f" assumed {number(first.assumed_ids_per_sample)}{others}. {effect}",
        evidence=[
            f"{table.name}: {number(_measured(table))} measured,"
            f" {number(table.assumed_ids_per_sample)} assumed, on"
            f" {name_ranks(shard.rank for shard in table.shards)}."
            + (f" It {table.drift.text}." if table.drift else "")
            for table in wrong[:_SHOWN_TABLES]
        ]
        + ([stakes.evidence] if stakes else []),
        advice=f"Give the planner the measured figures, as in {first.name!r}:"
        f" ParameterConstraints({fields}). {_REPLAN} does so for every table, with no edit.",
    )


def _imbalance(plan: Plan, skew: Skew) -> Finding:
    busiest = next(rank for rank in plan.ranks if rank.rank == skew.busiest[0])
    held = {
        table.name: total([s for s in table.shards if s.rank == busiest.rank], "lookups") or 0
        for table in plan.tables
    }
    top = sorted(filter(held.get, held), key=held.__getitem__, reverse=True)[:5]
    mean = total(plan.ranks, "lookups") / len(plan.ranks)
    uneven = sorted(skew.uneven, key=lambda table: -held[table.name])
    forbidden = [split for split in skew.splits if split.forbidden_by]
    stakes, cause = _stakes(plan, skew), ""
    if uneven:
        cause = f" The cause is skew: {_uneven_text(uneven[0])}."
    elif forbidden:
        name, constraint = forbidden[0].table.name, forbidden[0].forbidden_by
        cause = f" The script's own {constraint} keeps {name} from being split."
    elif skew.splits:
        cause = (
            " A better balance requires splitting"
            f" {listing(split.table.name for split in skew.splits)}."
        )
    return Finding(
        code="imbalance",
        severity=NOTE if forbidden and not uneven else stakes.severity,  # the script asked for it
        ranks=skew.busiest,
        tables=[table.name for table in uneven] or [s.table.name for s in skew.splits] or top,
        attempt=plan.attempt,
        summary=f"{_skew_text(skew)}.{cause}{stakes.sentence}",
        evidence=[
            f"Rank {busiest.rank} serves {number(busiest.lookups)} lookups a step, and the mean is"
            f" {number(mean)}. Most are for {listing(f'{n} ({number(held[n])})' for n in top)}.",
            *(f"{_uneven_text(table)}." for table in uneven[1:_SHOWN_TABLES]),
            stakes.evidence,
        ],
        advice=_SPREAD if uneven else _placement_advice(plan, skew, top),
    )


def _uneven_text(table: Table) -> str:
    shard = max(table.shards, key=lambda shard: shard.lookups or 0)
    return (
        f"{(shard.lookups or 0) / table.lookups:.0%} of {table.name}'s ids fall in one of its"
        f" {len(table.shards)} row-wise shards, on rank {shard.rank}"
    )


def _placement_advice(plan: Plan, skew: Skew, top: list[str]) -> str:
    if plan.partitioner and skew.splits:
        return (
            f"Write {skew.splits[0].source}, beside the table's other constraints. {_REPLAN} tries"
            " this split in the planner, and needs no edit."
        )
    if plan.partitioner:
        return f"{_REPLAN} looks for constraints with which the planner does better."
    idlest = sorted(first_group(plan).ranks, key=lambda rank: rank.lookups or 0)
    if skew.splits:
        ranks = sorted(rank.rank for rank in idlest[: skew.splits[0].pieces])
        way = f"Split a table, as in {skew.splits[0].table.name!r}: column_wise(ranks={ranks})"
    else:
        way = f"Move a table, as in {top[:2][-1]!r}: table_wise(rank={idlest[0].rank})"
    return f"{way}, or let `distlog replan --observed` find a plan."


def _no_other_finding(record: Record) -> facts.Lack | None:
    """`imbalance` must not be clear if wrong pooling factors have unbalanced the ranks."""
    if any(finding.ranks for finding in find(record)):
        return facts.Lack("`pooling_mismatch` reports the imbalance", is_needless=True)
    return None


CHECK = Check(
    Stage.SPEED,
    find,
    {
        "pooling_mismatch": Scope(
            (facts.planner_calls, facts.table_inputs),
            lambda record: (
                "the planner's pooling factors were close to the measured ones, for"
                f" {counts.tables(record)}"
            ),
        ),
        "imbalance": Scope(
            (facts.table_inputs, _no_other_finding),
            lambda record: (
                f"no other placement of {counts.tables(record)} would spread the measured lookups"
                f" clearly better over {counts.ranks(record)}"
            ),
        ),
    },
)
