"""not_pipelined: a pipeline could not overlap a sharded module's input exchange."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import current_plan
from distlog.analysis.plans.shapes import total
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing
from distlog.events.measured import Pipelining
from distlog.events.sharding import DATA_PARALLEL

_SMALL_SHARE = 0.05  # of the lookups that travel


def find(record: Record) -> Iterator[Finding]:
    sourced = current_plan(record)
    if not sourced:
        return
    plan = sourced.plan
    travelling = [table for table in plan.tables if table.sharding_type != DATA_PARALLEL]
    lookups = {table.key: total(table.shards, "lookups") or 0 for table in travelling}
    used = {table.module for table in plan.tables if table.ids_per_sample is not None}
    reasons: dict[str, str | None] = {}
    for event in record.typed(Pipelining, plan.attempt):
        reasons |= event.data.computed_by
        reasons |= {module: None for module in event.data.untraced if module in used}
    if not reasons:
        return
    first, source = next(iter(reasons.items()))
    share = sum(n for (module, _), n in lookups.items() if module in reasons)
    share /= max(sum(lookups.values()), 1)
    # Where shard() was not told the paths, the tables cannot be matched to their modules.
    matters = plan.world_size > 1 and (share > _SMALL_SHARE or "" in used)
    modules = len(reasons) + len(event.data.pipelined)
    yield Finding(
        code="not_pipelined",
        severity=WARNING if matters else NOTE,
        tables=[table.name for table in plan.tables if table.module in reasons],
        attempt=plan.attempt,
        summary=f"{event.data.pipeline} cannot overlap the input exchange of"
        f" {listing(f'`{module}`' for module in reasons)}: {_reason(source)}.",
        evidence=[
            f"Ids are exchanged in forward for {len(reasons)} of {count(modules, 'module')}, with"
            f" {share:.0%} of the lookups that are sent between ranks.",
            *(f"`{module}`: {_reason(why)}." for module, why in list(reasons.items())[1:6]),
        ],
        advice=_advice(first, source),
    )


def _reason(source: str | None) -> str:
    if source is None:
        return "it is called from a module that the pipeline's fx trace does not enter"
    return f"its input is changed inside forward, by {source}"


def _advice(module: str, source: str | None) -> str:
    call = f"self.{module.rpartition('.')[2]}(batch.sparse_features)"
    if source is None:
        return f"Call the sharded module from the model's own forward, as {call}."
    if source.startswith("the module"):
        return "Pass pipeline_postproc=True to the pipeline, or do that work in the data loader."
    return f"Move {source} into the data loader, and pass the batch's field as it is: {call}."


def _compared(record: Record) -> str:
    modules = {module for event in record.typed(Pipelining) for module in event.data.pipelined}
    return f"the pipeline overlaps every sharded module in use: {count(len(modules), 'module')}"


CHECK = Check(
    Stage.SPEED,
    find,
    {"not_pipelined": Scope((facts.traced_pipeline, facts.sharded_tables), _compared)},
)
