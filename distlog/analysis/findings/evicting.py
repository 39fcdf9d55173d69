"""zch_overflow and eviction_churn: a pruned or managed table is too small."""

import statistics
from collections.abc import Iterator

from distlog.analysis.findings.check import Check, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.evictions import TableEvictions, evictions
from distlog.analysis.wording import listing

_FULL, _OVERFLOWING = 0.9, 0.25  # until a table is full, new ids overflow whatever its size
_CHURNING, _MIN_PASSES = 0.2, 3
_ITEP_WARM_UP = 10  # its first three passes replace the rows that were handed out blindly


def _churn(table: TableEvictions) -> float:
    passes = [p for p in table.passes if table.method != "itep" or p.iteration >= _ITEP_WARM_UP]
    recent = passes[-max(len(passes) // 2, _MIN_PASSES) :]
    return statistics.median(p.evicted_share for p in recent) if len(recent) >= _MIN_PASSES else 0


def find(record: Record) -> Iterator[Finding]:
    tables = record.derived(evictions)
    overflowing = [
        table
        for table in tables
        if table.method == "zch"
        and (table.occupancy or 0) >= min(_FULL, 1 - 1 / table.rows)
        and (table.unmapped_share or 0) >= _OVERFLOWING
    ]
    overflowing.sort(key=lambda table: -(table.unmapped_share or 0))
    if overflowing:
        worst = overflowing[0]
        yield _finding(
            "zch_overflow",
            overflowing,
            f"{worst.unmapped_share:.0%} of the ids of {worst.name} find no slot, and share its"
            " overflow row",
            f"Raise zch_size and num_embeddings above {worst.rows:,}, or filter out rare ids.",
        )
    churning = [t for t in tables if t not in overflowing and _churn(t) >= _CHURNING]
    if churning := sorted(churning, key=_churn, reverse=True):
        worst = churning[0]
        yield _finding(
            "eviction_churn",
            churning,
            f"{worst.name} replaces {_churn(worst):.0%} of its rows at each pass, so they go before"
            " they have learnt much",
            f"Raise num_embeddings above {worst.rows:,}, or evict less often.",
        )


def _finding(code: str, tables: list[TableEvictions], summary: str, advice: str) -> Finding:
    others = f"; likewise {listing(table.name for table in tables[1:])}" if tables[1:] else ""
    return Finding(
        code=code,
        severity=WARNING,
        tables=[table.name for table in tables],
        attempt=tables[0].passes[-1].attempt,
        summary=f"{summary}{others}.",
        evidence=[
            f"{table.name}: {table.rows:,} rows, {table.occupancy or 0:.0%} in use; its last passes"
            f" evicted {', '.join(f'{p.evicted_share:.0%}' for p in table.passes[-4:])} of them."
            for table in tables[:6]
        ],
        advice=advice,
    )


CHECK = Check(
    Stage.MODEL_QUALITY,
    find,
    {"zch_overflow": ("torchrec.zch",), "eviction_churn": ("torchrec.itep", "torchrec.zch")},
)
