"""not_learning: a table gets no ids, or is not updated by the optimizer that the script meant."""

import collections
import math
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import SourcedPlan, plans_in_use
from distlog.analysis.record import Record
from distlog.analysis.wording import listing
from distlog.events.learning import FeaturesWithIds, Optimizer
from distlog.events.measured import AllocatedShard, Allocation, Inputs

# In fewer samples or batches than these, a rare feature may have no id by chance.
_LEAST_SAMPLES, _LEAST_BATCHES = 500, 10
# The dense optimizers that each of FBGEMM's stands for.
_SAME_KIND = {
    "exact_sgd": ("SGD",),
    "exact_adagrad": ("Adagrad",),
    "exact_row_wise_adagrad": ("Adagrad", "RowWiseAdagrad"),
    "adam": ("Adam", "AdamW"),
    "partial_row_wise_adam": ("Adam", "AdamW"),
}


def find(record: Record) -> Iterator[Finding]:
    for sourced in plans_in_use(record):
        attempt = sourced.plan.attempt
        fused = {
            shard.table: shard
            for event in record.typed(Allocation, attempt)
            for shard in event.data.shards
            if shard.optimizer
        }
        dense = [event.data for event in record.typed(Optimizer, attempt)]
        for finding in (
            *_without_ids(record, sourced),
            *_given_in_vain(sourced, fused, dense),
            *_other_settings(fused, dense),
        ):
            finding.attempt = attempt
            yield finding


def _without_ids(record: Record, sourced: SourcedPlan) -> Iterator[Finding]:
    attempt = sourced.plan.attempt
    batches = [e for e in record.typed(Inputs, attempt) if not e.data.evaluating]
    samples = sum(event.data.samples * len(event.ranks) for event in batches)
    if samples < _LEAST_SAMPLES or len({event.step for event in batches}) < _LEAST_BATCHES:
        return
    seen = {f for event in record.typed(FeaturesWithIds, attempt) for f in event.data.features}
    empty = {
        feature: table.name
        for table in sourced.plan.tables
        for feature, ids in (table.ids_per_sample or {}).items()
        if not ids and feature not in seen
    }
    if empty:
        tables = list(dict.fromkeys(empty.values()))
        yield Finding(
            code="not_learning",
            severity=WARNING,
            tables=tables,
            summary=f"{listing(tables)} never got an id for {listing(map(repr, empty))}, on any"
            " rank, and so learnt nothing from there.",
            evidence=["Each of a rank's first 1,024 batches was looked at, and then sampled ones."],
            advice="Check that column's name and contents in the data, and what fills its lengths.",
        )


def _given_in_vain(
    sourced: SourcedPlan, fused: dict[str, AllocatedShard], dense: list[Optimizer]
) -> Iterator[Finding]:
    """Finds fused tables that were given to a dense optimizer, which cannot update them.

    That is harmless if the kernel does the same, or the script chose the kernel's optimizer too.
    """
    chosen = {config.name for config in sourced.configs.values() if config.optimizer}
    for part in sourced.applied:
        if "optimizer" in (part.sharder.settings.get("fused_params") or {}):
            chosen |= {table.name for table in part.tables}
    missed = collections.defaultdict(set)
    for optimizer in dense:
        for table in fused.keys() & set(optimizer.fused_tables) - chosen:
            shard = fused[table]
            is_alike = optimizer.name in _SAME_KIND.get(shard.optimizer or "", ())
            rate = optimizer.settings.get("lr", 0)
            if not (is_alike and math.isclose(rate, shard.learning_rate or 0, rel_tol=1e-4)):
                missed[optimizer.name, rate].add(table)
    for (name, rate), tables in missed.items():
        shard = fused[min(tables)]
        yield Finding(
            code="not_learning",
            severity=WARNING,
            tables=sorted(tables),
            summary=f"{name} (lr {rate:g}) was given {listing(sorted(tables))}, and cannot update a"
            f" fused table. The kernel's own {shard.optimizer} (lr {shard.learning_rate:g}) does.",
            evidence=["A fused kernel updates in the backward pass, and leaves no gradient."],
            advice=f"Before sharding, call apply_optimizer_in_backward({name}, tables.parameters(),"
            f' {{"lr": {rate:g}}}), and give the dense optimizer the other parameters.',
        )


def _other_settings(fused: dict[str, AllocatedShard], dense: list[Optimizer]) -> Iterator[Finding]:
    differing = collections.defaultdict(set)
    for table, shard in fused.items():
        alike = [one for one in dense if one.name in _SAME_KIND.get(shard.optimizer or "", ())]
        if not alike:
            continue
        for name, value in shard.settings.items():
            theirs = alike[0].settings.get(name, value)
            if not math.isclose(value, theirs, rel_tol=1e-4):
                differing[f"{name} {value:g} where {alike[0].name} has {theirs:g}"].add(table)
    if differing:
        tables = sorted(set().union(*differing.values()))
        yield Finding(
            code="not_learning",
            severity=NOTE,
            tables=tables,
            summary=f"the fused optimizer of {listing(tables)} has {listing(differing)}.",
            advice="FBGEMM has defaults of its own. If the two should agree, name these settings in"
            " fused_params or apply_optimizer_in_backward.",
        )


CHECK = Check(
    Stage.MODEL_QUALITY,
    find,
    {
        "not_learning": Scope(
            (facts.table_inputs,), "the tables that were looked up have a rate above 0"
        )
    },
)
