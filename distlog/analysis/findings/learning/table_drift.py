"""Finds the tables whose replicas under 2D sharding are never averaged, which is a replica_drift.

Replicas rightly differ between two calls of `sync()`, however far apart the script has put them.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.failures import endings
from distlog.analysis.findings import facts
from distlog.analysis.findings.check import CannotTell, Check, Scope, Stage
from distlog.analysis.findings.finding import ERROR, Finding
from distlog.analysis.findings.learning.replica_drift import equal_ranks, moves_weights
from distlog.analysis.plans import all_plans
from distlog.analysis.plans.shapes import SourcedPlan
from distlog.analysis.record import Record
from distlog.analysis.wording import count, listing
from distlog.events.collectives import CallSite
from distlog.events.ranks import name_ranks
from distlog.events.sharding import Sharding
from distlog.events.tables import TableSums

_SHORT_JOB_BATCHES = 32  # a trial run may end before its first `sync()`
_LONGEST_INTERVAL_BATCHES = 2048  # a job that has not ended may yet call it
_LONGEST_GAP_RATIO = 4  # to the batches that came before the last `sync()`
# Of a shard's norm. A step changes few rows, and an all-reduce leaves the copies exactly equal.
_TOLERANCE = 1e-9
_COMPARED_SYNCS = 2  # the last ones


class _Comparison(NamedTuple):
    batches: int
    syncs: int
    is_after_sync: bool
    step: int | None
    differing: dict[str, set[int]]  # by table, the ranks of its unequal shards
    sizes: set[int]  # of the shards
    sums: list[float]


def find(record: Record) -> Iterator[Finding]:
    for sourced in reversed(_replicated(record)):
        compared = record.derived(_comparisons).get(_key(sourced), [])
        if finding := _unequal_after_sync(compared) or _never_synced(record, sourced, compared):
            yield finding.of_attempt(sourced.plan.attempt, len(record.manifest.attempts))
            return


def _replicated(record: Record) -> list[SourcedPlan]:
    if not any(event.data.global_ranks for event in record.typed(Sharding)):
        return []
    plans = record.derived(all_plans)
    return [s for s in plans if s.plan.replication and s.plan.replication.groups[1:]]


def _key(sourced: SourcedPlan) -> tuple[int, int]:
    return sourced.plan.attempt, sourced.applied[0].call


def _comparisons(record: Record) -> dict[tuple[int, int], list[_Comparison]]:
    """Returns the comparisons in order, by attempt and sharding call."""
    held = collections.defaultdict(lambda: collections.defaultdict(list))  # type: ignore[var-annotated]
    steps = {}
    for attempt, ranks, events in record.by_rank(TableSums):
        for event in events:
            sums = event.data
            at = (attempt, sums.call, sums.batches, sums.syncs, sums.is_after_sync)
            steps[at] = event.step
            for shard in sums.shards:
                place = (shard.table, shard.values, shard.module, *shard.offsets)
                held[at][place].append((shard.sum, shard.norm, ranks))
    found = collections.defaultdict(list)
    for at, by_shard in sorted(held.items()):
        shared = {k: v for k, v in sorted(by_shard.items()) if v[1:] or v[0][2][1:]}
        differing: dict[str, set[int]] = collections.defaultdict(set)
        for (table, *_), figures in shared.items():
            if equal_ranks(figures, _TOLERANCE)[1:]:
                differing[table].update(rank for *_, ranks in figures for rank in ranks)
        if shared:
            sizes, sums_ = {place[1] for place in shared}, [v[0][0] for v in shared.values()]
            found[at[:2]].append(
                _Comparison(at[2], at[3], at[4], steps[at], differing, sizes, sums_)
            )
    return found


def _always_differing(compared: list[_Comparison]) -> dict[str, set[int]]:
    last = compared[-1].differing if compared else {}
    return {t: ranks for t, ranks in last.items() if all(t in one.differing for one in compared)}


def _unequal_after_sync(compared: list[_Comparison]) -> Finding | None:
    synced = [one for one in compared if one.is_after_sync][-_COMPARED_SYNCS:]
    if len(synced) < _COMPARED_SYNCS or not (tables := _always_differing(synced)):
        return None
    return _finding(
        tables,
        synced[0].step,
        "still differ after `sync()`.",
        f"The replicas were compared just after calls {synced[0].syncs:,} and {synced[-1].syncs:,}"
        " of `sync()`.",
        "Check that a custom all-reduce averages its tensors in place, over the replica group, and"
        " that `sync()` covers these tables.",
    )


def _never_synced(
    record: Record, sourced: SourcedPlan, compared: list[_Comparison]
) -> Finding | None:
    replication = sourced.plan.replication
    assert replication
    syncs = max([replication.syncs or 0, *(one.syncs for one in compared)])
    apart = [one for one in compared if one.syncs == syncs and not one.is_after_sync]
    # The checksums of a large table cover a sample of it, which the first steps may not touch.
    apart = list(itertools.dropwhile(lambda one: not one.differing, apart))
    if not (tables := _always_differing(apart)) or apart[0].sums == apart[-1].sums:
        return None  # they met by other means, or are not trained
    if not _is_overdue(record, sourced.plan.attempt, apart):
        if syncs:
            return None
        raise CannotTell("the tables' replicas differ, but the first `sync()` may not be due yet")
    sites = record.typed(CallSite, sourced.plan.attempt)
    for site in (event.data for event in sites if event.step is not None):
        is_by_hand = moves_weights(site) and not (site.via or "").startswith("torchrec.")
        if is_by_hand and site.first_values in {*apart[-1].sizes, sum(apart[-1].sizes)}:
            raise CannotTell(f"the tables' replicas differ, but {site.site} may be averaging them")
    why = "was not called again" if syncs else "was never called"
    return _finding(
        tables,
        apart[0].step,
        f"are {'no longer' if syncs else 'never'} averaged, since `sync()` {why}.",
        f"The replicas differed in all {count(len(apart), 'comparison')}, from step {apart[0].step}"
        f" to {apart[-1].step}. Each of the {len(replication.groups):,} replica groups trains its"
        " own copy, on its own share of the data.",
        "Call the DMPCollection's `sync()` after the optimizer's step, in every step or every few.",
    )


def _is_overdue(record: Record, attempt: int, apart: list[_Comparison]) -> bool:
    first, last = apart[0], apart[-1]
    is_last_attempt = attempt == record.manifest.attempts[-1].number
    if not last.syncs and is_last_attempt and endings.status(record) == "succeeded":
        return last.batches >= _SHORT_JOB_BATCHES
    gap = last.batches - first.batches
    return gap >= max(_LONGEST_INTERVAL_BATCHES, _LONGEST_GAP_RATIO * first.batches)


def _finding(
    tables: dict[str, set[int]], step: int | None, what: str, evidence: str, advice: str
) -> Finding:
    ranks = sorted(set().union(*tables.values()))
    return Finding(
        code="replica_drift",
        severity=ERROR,
        ranks=ranks,
        tables=list(tables),
        step=step,
        summary=f"the replicas of {listing(tables)} on {name_ranks(ranks)} {what}",
        evidence=[evidence],
        advice=advice,
    )


def _compared_tables(record: Record) -> facts.Lack | None:
    settings = [s.plan.replication.settings for s in _replicated(record) if s.plan.replication]
    if all(one.get("sharding_strategy") == "fully_sharded" for one in settings):
        return facts.Lack("no table has replicas that need `sync()`", is_needless=True)
    return facts.attached(record, "torchrec.replication", "torchrec.inputs") or facts.require(
        record.derived(_comparisons), "the replicas of the tables were not compared"
    )


def _compared(record: Record) -> str:
    comparisons = count(sum(map(len, record.derived(_comparisons).values())), "comparison")
    return f"the tables' replicas showed no lasting difference, in {comparisons}"


CHECK = Check(Stage.MODEL_QUALITY, find, {"replica_drift": Scope((_compared_tables,), _compared)})
