"""not_learning: a table gets no ids, or is not updated by the optimizer that the script meant."""

import collections
import math
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import SourcedPlan, plans_in_use
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import all_metrics
from distlog.analysis.wording import count, listing
from distlog.events.learning import FeaturesWithIds, FusedRate, Optimizer
from distlog.events.measured import AllocatedShard, Allocation, Inputs
from distlog.events.metrics import FUSED_RATE, RATE

# In fewer samples or batches than these, a rare feature may have no id by chance.
_LEAST_SAMPLES, _LEAST_BATCHES = 500, 10
_DEFAULT_RATE = 0.01  # FBGEMM's
_RATE_RATIO = 20  # a dense rate over so many times the tables' leaves them far behind
_SMALL_EPS = 1e-7  # the libraries' defaults differ below this, where they only keep 0 out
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
        in_vain = list(_given_in_vain(sourced, fused, dense))
        named = {table for finding in in_vain for table in finding.tables}
        for finding in (
            *_without_ids(record, sourced),
            *in_vain,
            *_at_default_rate(record, sourced, {t: fused[t] for t in fused.keys() - named}),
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
            " rank, and so learnt nothing from such features.",
            evidence=[
                "distlog checked each rank's first 1,024 batches, and a sample of the later ones."
            ],
            advice="Check that column's name and contents in the data, and the code that fills its"
            " lengths.",
        )


def _given(sourced: SourcedPlan, setting: str) -> set[str]:
    """Returns the tables whose script chose this setting of their kernel, or all settings."""
    tables = {config.name for config in sourced.configs.values() if config.optimizer}
    for part in sourced.applied:
        if setting in (part.sharder.settings.get("fused_params") or {}):
            tables |= {table.name for table in part.tables}
    return tables


def _at_default_rate(
    record: Record, sourced: SourcedPlan, fused: dict[str, AllocatedShard]
) -> Iterator[Finding]:
    attempt = sourced.plan.attempt
    metrics = [metric for metric in record.derived(all_metrics) if metric.attempt == attempt]
    dense_rate = max((metric.max for metric in metrics if metric.source == RATE), default=0)
    if not dense_rate > _RATE_RATIO * _DEFAULT_RATE:
        return
    # A script may set the rate after sharding, through the fused optimizer or a scheduler.
    steady = {m.name for m in metrics if m.source == FUSED_RATE and m.min == m.max == _DEFAULT_RATE}
    left: set[str] = set()
    changed = _given(sourced, "learning_rate")
    for event in record.typed(FusedRate, attempt):
        (left if event.data.series in steady else changed).update(event.data.tables)
    if tables := sorted(left.intersection(fused) - changed):
        yield Finding(
            code="not_learning",
            severity=WARNING,
            tables=tables,
            summary=f"no learning rate was given for {listing(tables)}. The fused optimizer has the"
            f" library's default of {_DEFAULT_RATE:g}, and the dense one {dense_rate:g}, which is"
            f" {dense_rate / _DEFAULT_RATE:.3g} times as much.",
            advice="Before sharding, give the tables their rate with apply_optimizer_in_backward,"
            ' or set "learning_rate" in fused_params.',
        )


def _given_in_vain(
    sourced: SourcedPlan, fused: dict[str, AllocatedShard], dense: list[Optimizer]
) -> Iterator[Finding]:
    """Finds fused tables that were given to a dense optimizer, which cannot update them.

    That is harmless if the kernel does the same, or the script chose the kernel's optimizer too.
    """
    chosen, missed = _given(sourced, "optimizer"), collections.defaultdict(set)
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
            summary=f"{name} (lr {rate:g}) was given {listing(sorted(tables))}, but cannot update a"
            f" fused table. The kernel's own {shard.optimizer} (lr {shard.learning_rate:g}) makes"
            " the updates instead.",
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
            is_harmless = name == "eps" and max(value, theirs) <= _SMALL_EPS
            if not (is_harmless or math.isclose(value, theirs, rel_tol=1e-4)):
                differing[f"{name} {value:g} where {alike[0].name} has {theirs:g}"].add(table)
    if differing:
        tables = sorted(set().union(*differing.values()))
        yield Finding(
            code="not_learning",
            severity=NOTE,
            tables=tables,
            summary=f"the fused optimizer of {listing(tables)} has {listing(differing)}.",
            advice="FBGEMM has defaults of its own. If the two optimizers should agree, name these"
            " settings in fused_params or apply_optimizer_in_backward.",
        )


def _compared(record: Record) -> str:
    tables = {table.name for sourced in plans_in_use(record) for table in sourced.plan.tables}
    return f"the ids and optimizers of {count(len(tables), 'table')} showed no mistake"


CHECK = Check(Stage.MODEL_QUALITY, find, {"not_learning": Scope((facts.table_inputs,), _compared)})
