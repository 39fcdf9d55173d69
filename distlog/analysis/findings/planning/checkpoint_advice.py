"""Keeps the advice on plans from costing a run the checkpoints that it saved or loaded."""

from distlog.analysis.findings.finding import Finding
from distlog.analysis.plans import plans_in_use
from distlog.analysis.plans.balance import avoidable_skew
from distlog.analysis.plans.resuming import Checkpoints, checkpoints
from distlog.analysis.record import Record
from distlog.analysis.wording import listing

_ON_LOOKUPS = ("imbalance", "pooling_mismatch")
_ON_PLANNER_INPUTS = ("memory_underestimated", "topology_mismatch", "unused_constraint")
_ON_TABLE_SIZES = ("table_size", "zch_overflow", "eviction_churn")
_REPLAN = (
    "`distlog replan --observed --save FILE` finds a plan under which the checkpoints still load,"
    " and says what --fresh would gain."
)


def mind_checkpoints(record: Record, findings: list[Finding]) -> None:
    codes = (*_ON_LOOKUPS, *_ON_PLANNER_INPUTS, *_ON_TABLE_SIZES)
    waiting = [finding for finding in findings if finding.code in codes]
    for sourced in reversed(plans_in_use(record) if waiting else []):
        names = {table.name for table in sourced.plan.tables}
        of_plan = [one for one in waiting if not one.tables or names.intersection(one.tables)]
        waiting = [one for one in waiting if one not in of_plan]
        if of_plan and (saved := checkpoints(record, sourced)):
            for finding in of_plan:
                finding.advice = _advice(finding, saved)


def _advice(finding: Finding, saved: Checkpoints) -> str:
    if finding.code in _ON_TABLE_SIZES:
        return f"{finding.advice} The run's checkpoints do not load into tables of another size."
    rule = f"The run's checkpoints load only while {_condition(saved)}."
    if finding.code in _ON_PLANNER_INPUTS:
        return f"{finding.advice} This change can alter the plan. {rule}"
    skew = avoidable_skew(saved.sourced)
    if skew and skew.uneven and finding.code == "imbalance":
        rule = f"Hashing would spread the ids, but separate them from their trained rows. {rule}"
    if saved.sourced.call:  # constraints that are written by hand can move any other table too
        return f"{_REPLAN} {rule}"
    needs_cut = skew and any(saved.cutting_obstacle(split.table) for split in skew.splits)
    if saved.is_per_rank or needs_cut or (skew and skew.uneven):
        return f"{rule} `distlog replan --observed` says what --fresh would gain."
    return f"{finding.advice} {rule}"


def _condition(saved: Checkpoints) -> str:
    if saved.is_per_rank:
        return "every shard stays on its rank, since each rank has a file of its own"
    condition = "no table moves to or from data_parallel"
    if uncuttable := [table.name for table in saved.uncuttable()]:
        condition += f", and the columns of {listing(uncuttable)} are split as they are now"
    return condition
