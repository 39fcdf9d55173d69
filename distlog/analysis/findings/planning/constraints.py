"""unused_constraint: TorchRec silently ignores a constraint that names no table."""

import difflib
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import plans_in_use
from distlog.analysis.plans.ignored import asked_for
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing
from distlog.events.sharding import PlannerCall, TableConfig

_ALIKE_NAMES = 0.75  # difflib's ratio, from which one name is taken for a typo of another


def find(record: Record) -> Iterator[Finding]:
    events = record.typed(PlannerCall)
    calls = [event.data for event in events if event.attempt == events[-1].attempt]
    # One dict may serve several planners, each for a part of the model.
    tables = {table.name: table for call in calls for table in call.tables}
    given = {name: fields for call in calls for name, fields in call.constraints.items()}
    unused = [name for name in given if name not in tables]
    if not unused or not tables:
        return
    free = [table for name, table in tables.items() if name not in given]
    meant = {name: near for name in unused if (near := _near_miss(name, free))}
    first = next(iter(meant), unused[0])
    hint = f"; {meant[first]} was probably meant" if meant else ""
    verb = "does" if len(unused) == 2 else "do"
    more = f", and neither {verb} {len(unused) - 1} more" if len(unused) > 1 else ""
    yield Finding(
        code="unused_constraint",
        severity=WARNING if any(given[name] for name in meant) else NOTE,
        tables=list(dict.fromkeys(meant.values())),
        attempt=events[-1].attempt,
        summary=f"the constraint {first!r} matches no table{more}{hint}.",
        evidence=[
            *(
                f"{name!r} sets {listing(given[name]) or 'nothing'}, which {table} never got."
                for name, table in list(meant.items())[:6]
            ),
            f"{len(given) - len(unused)} of {count(len(given), 'constraint')} matched. The tables"
            f" are {listing(tables, most=6)}.",
        ],
        advice=f"Write {meant[first]!r}: ParameterConstraints(...) instead of {first!r}."
        if meant
        else f"Remove {listing(map(repr, unused))} from the constraints.",
    )


def _near_miss(name: str, tables: list[TableConfig]) -> str | None:
    """Returns the table that was meant by a feature's name, a parameter's path or a typo."""
    for table in tables:
        if name in table.features or table.name in name.split("."):
            return table.name
    by_lower = {table.name.lower(): table.name for table in tables}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=_ALIKE_NAMES)
    return by_lower[close[0]] if close else None


def _constrained(record: Record) -> set[str]:
    return {name for event in record.typed(PlannerCall) for name in event.data.constraints}


def _constraints(record: Record) -> facts.Lack | None:
    reason = "the planner was given no constraint"
    return facts.planner_calls(record) or facts.applies(record, _constrained(record), reason)


def _compared(record: Record) -> str:
    asked = {name for one in plans_in_use(record) for name, c in asked_for(one).items() if c}
    given = count(len(asked or _constrained(record)), "constraint")
    return f"the planner's {given} matched the tables and the plan"


# `given_constraints` compares the plan with the same constraints.
SCOPE = Scope((_constraints,), _compared)
CHECK = Check(Stage.PLANNER_INPUTS, find, {"unused_constraint": SCOPE})
