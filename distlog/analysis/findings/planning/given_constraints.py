"""unused_constraint: what DISTLOG_CONSTRAINTS holds did not reach the planner, or its plan."""

from collections.abc import Iterator

from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.findings.planning.constraints import SCOPE
from distlog.analysis.plans import SourcedPlan, ignored, plans_in_use
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.advice import GivenConstraints
from distlog.events.job import Start
from distlog.events.sharding import Sharding
from distlog.settings import unquoted

_SHOWN_CONSTRAINTS = 6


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
    for sourced in plans_in_use(record):
        yield from _ignored(sourced)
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
            evidence=[f"The unknown tables are {', '.join(unknown)}."] if len(unknown) > 4 else [],
            advice="Fix the names, or save the file again from this run.",
        )
    if overruled := {(o.table, o.field): o.reason for g in given for o in g.overruled}:
        tables = list(dict.fromkeys(table for table, _ in overruled))
        yield Finding(
            code="unused_constraint",
            severity=NOTE,
            tables=tables,
            attempt=last,
            summary=f"{listing(tables)} did not get all the constraints in {given[0].path}.",
            evidence=[f"{table}'s {field}: {why}." for (table, field), why in overruled.items()],
            advice='With "override": true the file overrides the script. Only the script can move a'
            " table to or from data_parallel.",
        )


def _ignored(sourced: SourcedPlan) -> Iterator[Finding]:
    """The script's own constraints make a note, since its own enumerator may mean to skip them."""
    if sourced.plan.applied_by == "reshard" or not (unmet := ignored.of_plan(sourced)):
        return
    of_script = sourced.constraints_of_script
    of_file = [one for one in unmet if one.value != of_script.get(one.table, {}).get(one.field)]
    source = sourced.given.path if sourced.given and of_file else "the script"
    first, tables = (of_file or unmet)[0], list(dict.fromkeys(one.table for one in unmet))
    enumerator = ignored.own_enumerator(sourced.call)
    others = [name for name in tables if name != first.table]
    more = f"; the same holds for {listing(others)}" if others else ""
    yield Finding(
        code="unused_constraint",
        severity=WARNING if of_file else NOTE,
        tables=tables,
        attempt=sourced.plan.attempt,
        summary=f"{first.table} {first.outcome}, though {source} asks for"
        f" {first.field}={first.value}{more}.",
        evidence=[f"{one.text}." for one in unmet[:_SHOWN_CONSTRAINTS]],
        advice=f"The script's enumerator, {enumerator}, lists each table's options. Make it read"
        " the constraints, or ask for that placement in the way that it expects."
        if enumerator
        else "Look for what changes the plan in the script: a proposer, a callback or an edit.",
    )


CHECK = Check(Stage.PLANNER_INPUTS, find, {"unused_constraint": SCOPE})
