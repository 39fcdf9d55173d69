"""table_size: a table has far more rows than ids, or far fewer."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.ids import TableIds, table_ids
from distlog.analysis.wording import count, listing

_FAR_TOO_MANY = 20  # rows for each distinct id
_FAR_TOO_FEW = 2  # rows that 99% of the lookups need, for each row that there is
_LEAST_SPARE_ROWS = 10_000  # a table with no more rows than this is too small to be worth cutting
# Until new ids have all but stopped coming, a run is too short to say how many there are.
_SETTLED_NEW_IDS, _SETTLED_LOOKUPS_AN_ID = 0.001, 20


def _has_settled(table: TableIds) -> bool:
    return (
        table.new_id_share <= _SETTLED_NEW_IDS
        and table.lookups >= table.distinct_ids * _SETTLED_LOOKUPS_AN_ID > 0
    )


def _is_too_large(table: TableIds) -> bool:
    most_rows = max(table.distinct_ids * _FAR_TOO_MANY, _LEAST_SPARE_ROWS)
    return _has_settled(table) and table.rows > most_rows


def _is_too_small(table: TableIds) -> bool:
    return table.rows_for_99_percent >= table.rows * _FAR_TOO_FEW


def find(record: Record) -> Iterator[Finding]:
    tables = record.derived(table_ids)
    if small := sorted(filter(_is_too_small, tables), key=lambda t: t.rows / t.distinct_ids):
        way = "Enlarge the table" if small[0].remapped_by else "Raise num_embeddings, or use ZCH"
        yield _finding(record, small, "few", f"{way}: {_keeps(small[0])}.")
    if large := sorted(filter(_is_too_large, tables), key=lambda t: -t.rows * t.dim):
        advice = (
            "If the rest of the data has no other ids, number the ids from 0 and lower"
            f" num_embeddings. As a ZCH or ITEP table, {_keeps(large[0])}."
        )
        yield _finding(record, large, "many", advice)


def _keeps(table: TableIds) -> str:
    return f"{table.rows_for_99_percent:,} rows would keep 99% of {table.name}'s lookups"


def _finding(record: Record, tables: list[TableIds], too: str, advice: str) -> Finding:
    first = tables[0]
    others = (
        (f"; the same holds for {listing(table.name for table in tables[1:])}")
        if tables[1:]
        else ""
    )
    return Finding(
        code="table_size",
        severity=NOTE,
        tables=[table.name for table in tables],
        attempt=record.manifest.attempts[-1].number,
        summary=f"{first.name} has far too {too} rows: {first.rows:,}, for {first.distinct_ids:,}"
        f" distinct ids{others}.",
        evidence=[
            f"{table.name}: {table.rows:,} rows, {table.distinct_ids:,} ids in {table.lookups:,}"
            f" lookups; {table.rows_for_99_percent:,} ids account for 99% of the lookups."
            for table in tables[:6]
        ],
        advice=advice,
    )


def _compared(record: Record) -> str:
    tables = record.derived(table_ids)
    compared = f"the rows fit the ids that were seen, in {count(len(tables), 'table')}"
    if growing := sum(not _has_settled(table) for table in tables):
        return f"{compared}; new ids were still arriving in {growing}"
    return compared


CHECK = Check(Stage.MEMORY, find, {"table_size": Scope((facts.id_profiles,), _compared)})
