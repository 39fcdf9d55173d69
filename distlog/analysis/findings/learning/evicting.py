"""zch_overflow and eviction_churn: a pruned or managed table is too small."""

import statistics
from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.evictions import ShardUse, TableEvictions, evictions
from distlog.analysis.wording import count, listing

_FULL = 0.9  # a share of the rows; until a table is full, new ids overflow whatever its size
_OVERFLOWING = 0.25  # the share of a shard's ids that find no slot
_CHURNING = 0.2  # the share of the rows that a pass evicts, so that a row lasts about five passes
_MIN_PASSES = 3  # so that one large pass is no churn
_ITEP_WARM_UP = 10  # its first three passes replace the rows that were handed out blindly
_SIZING = "With DISTLOG_IDS=1, `distlog ids` gives the size that a table needs."


def _churn(table: TableEvictions) -> float:
    shares = _evicted_shares(table)
    return statistics.median(shares) if shares else 0


def _evicted_shares(table: TableEvictions) -> list[float]:
    """Lists the recent passes' shares, or none if there are too few to judge by."""
    if table.method == "hash_zch":  # it has no passes, and evicts as ids arrive
        return []
    passes = [p for p in table.passes if table.method != "itep" or p.iteration >= _ITEP_WARM_UP]
    recent = passes[-max(len(passes) // 2, _MIN_PASSES) :]
    return [p.evicted_share for p in recent] if len(recent) >= _MIN_PASSES else []


def _overflowing(table: TableEvictions) -> list[ShardUse]:
    """Lists the full shards in which many ids find no slot, the worst first."""
    found = [
        shard
        for shard in table.shards
        if table.method != "itep"
        and shard.occupancy >= min(_FULL, 1 - 1 / shard.rows)
        and (shard.unmapped_share or 0) >= _OVERFLOWING
    ]
    return sorted(found, key=lambda shard: -(shard.unmapped_share or 0) * shard.ids_share)


def _overflow(tables: list[TableEvictions]) -> Finding:
    worst, full = tables[0], _overflowing(tables[0])
    larger = f"raise zch_size and num_embeddings above {worst.rows:,}, or filter out rare ids."
    if (worst.occupancy or 0) >= _FULL or len(full) == len(worst.shards):
        lost = sum((shard.unmapped_share or 0) * shard.ids_share for shard in worst.shards)
        summary = (
            f"{lost:.0%} of the ids of {worst.name} find no slot, and share a row with other ids"
        )
        return _finding("zch_overflow", tables, summary, f"{larger.capitalize()} {_SIZING}")
    emptiest = min(worst.shards, key=lambda shard: shard.occupancy)
    finding = _finding(
        "zch_overflow",
        tables,
        f"{worst.name}'s shard on rank {full[0].rank} gets {full[0].ids_share:.0%} of the table's"
        f" ids, and {full[0].unmapped_share:.0%} of them find no slot, while its shard on rank"
        f" {emptiest.rank} is {emptiest.occupancy:.0%} in use",
        "Each shard takes an equal block of the ids from 0 to input_hash_size. Set input_hash_size"
        " to the real range of the ids, or hash them over the range before they reach the model. If"
        f" the table then still overflows, {larger} {_SIZING}",
    )
    finding.ranks = sorted(shard.rank for shard in full)
    return finding


def find(record: Record) -> Iterator[Finding]:
    tables = record.derived(evictions)
    overflowing = sorted(filter(_overflowing, tables), key=lambda t: -(t.unmapped_share or 0))
    if overflowing:
        yield _overflow(overflowing)
    churning = [t for t in tables if t not in overflowing and _churn(t) >= _CHURNING]
    if churning := sorted(churning, key=_churn, reverse=True):
        worst = churning[0]
        yield _finding(
            "eviction_churn",
            churning,
            f"{worst.name} replaces {_churn(worst):.0%} of its rows at each pass, so rows are"
            " evicted before they have learnt much",
            f"Raise num_embeddings above {worst.rows:,}, or evict less often.",
        )


def _finding(code: str, tables: list[TableEvictions], summary: str, advice: str) -> Finding:
    others = (
        (f"; the same holds for {listing(table.name for table in tables[1:])}")
        if tables[1:]
        else ""
    )
    return Finding(
        code=code,
        severity=WARNING,
        tables=[table.name for table in tables],
        attempt=tables[0].passes[-1].attempt,
        summary=f"{summary}{others}.",
        evidence=[
            f"{table.name}: {table.rows:,} rows, {table.occupancy or 0:.0%} in use; its last passes"
            f" evicted {', '.join(f'{p.evicted_share:.0%}' for p in table.passes[-4:])} of the"
            " rows."
            for table in tables[:6]
        ],
        advice=advice,
    )


def _zch_tables(record: Record) -> facts.Lack | None:
    has_zch = any(table.method != "itep" for table in record.derived(evictions))
    return facts.applies(record, has_zch, "the job has no ZCH table")


def _enough_passes(record: Record) -> facts.Lack | None:
    tables = [table for table in record.derived(evictions) if table.method != "hash_zch"]
    return facts.applies(record, tables, "no table evicts in passes") or facts.require(
        any(map(_evicted_shares, tables)), f"no table has had {_MIN_PASSES} regular eviction passes"
    )


def _compared_slots(record: Record) -> str:
    tables = count(sum(table.method != "itep" for table in record.derived(evictions)), "ZCH table")
    return f"no full shard turned away {_OVERFLOWING:.0%} of its ids, in {tables}"


def _compared_passes(record: Record) -> str:
    churns = [_churn(table) for table in record.derived(evictions) if _evicted_shares(table)]
    return f"a pass evicts at most {max(churns):.0%} of the rows, in {count(len(churns), 'table')}"


CHECK = Check(
    Stage.MODEL_QUALITY,
    find,
    {
        "zch_overflow": Scope((facts.zch_slots, _zch_tables), _compared_slots),
        "eviction_churn": Scope((facts.eviction_passes, _enough_passes), _compared_passes),
    },
)
