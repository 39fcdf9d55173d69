"""unused_constraint: what DISTLOG_CONSTRAINTS holds did not reach the planner."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.advice import GivenConstraints
from distlog.events.job import Start
from distlog.events.sharding import Sharding
from distlog.settings import unquoted


def find(record: Record) -> Iterator[Finding]:
    last = record.manifest.attempts[-1].number if record.manifest.attempts else 0
    given = [event.data for event in record.typed(GivenConstraints, last)]
    variables = (event.data.environment for event in record.typed(Start, last))
    is_set = any(unquoted(values.get("DISTLOG_CONSTRAINTS", "")) for values in variables)
    if is_set and not given and record.typed(Sharding, last):
        yield Finding(
            code="unused_constraint",
            severity=WARNING,
            attempt=last,
            summary="DISTLOG_CONSTRAINTS had no effect: distlog saw no planner.",
            evidence=["The plan was built by hand or loaded, or torchrec.planner is disabled."],
            advice="Let a planner make the plan, as DistributedModelParallel does with plan=None.",
        )
    if not given:
        return
    # One file may serve several planners, each for a part of the model.
    unknown = [n for n in given[0].unknown_tables if all(n in g.unknown_tables for g in given)]
    if unknown:
        yield Finding(
            code="unused_constraint",
            severity=WARNING,
            attempt=last,
            summary=f"{given[0].path} has constraints for {listing(unknown)}, and the model has no"
            " such table.",
            evidence=[f"They are {', '.join(unknown)}."] if len(unknown) > 4 else [],
            advice="Mend the names, or save the file again from this run.",
        )
    if overruled := {(o.table, o.field): o.reason for g in given for o in g.overruled}:
        tables = list(dict.fromkeys(table for table, _ in overruled))
        yield Finding(
            code="unused_constraint",
            severity=NOTE,
            tables=tables,
            attempt=last,
            summary=f"{listing(tables)} did not get all that {given[0].path} holds.",
            evidence=[f"{table}'s {field}: {why}." for (table, field), why in overruled.items()],
            advice='With "override": true the file outranks the script. Only the script can move a'
            " table to or from data_parallel.",
        )


CHECK = Check(
    Stage.PLANNER_INPUTS,
    find,
    {
        "unused_constraint": Scope(
            (facts.planner_calls,), "no constraint of DISTLOG_CONSTRAINTS went unused"
        )
    },
)
