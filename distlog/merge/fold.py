"""Folds equal events of different ranks into one row, losing nothing."""

from collections.abc import Callable
from pathlib import Path

import duckdb

from distlog.events.codec import MAX_LINE_BYTES
from distlog.merge.database import Connection, connect, file_literal, literal
from distlog.merge.manifest import WriterRecord
from distlog.settings import LEVELS
from distlog.store.layout import Segment, Writer
from distlog.store.reader import is_intact, parse_line, read_lines

_MEMORY_MB = 400
_BUCKET_BYTES = 96 << 20
_LEVELS = " ".join(f"WHEN '{name}' THEN {number}" for name, number in LEVELS.items())


def fold(
    segments: list[Segment], target: Path, scratch: Path, on_progress: Callable[[float], None]
) -> list[WriterRecord]:
    # DuckDB would make a guess at some damage: it takes "us":1.7 for 2.
    checked = [s if is_intact(s.path) else _clean_copy(s, scratch) for s in segments]
    try:
        return _fold(checked, target, scratch, on_progress)
    except (duckdb.InvalidInputException, duckdb.IOException):
        # DuckDB gives up at a huge line, and at a file that was trimmed meanwhile.
        cleaned = [_clean_copy(segment, scratch) for segment in segments]
        return _fold(cleaned, target, scratch, on_progress)


def _rank(writer: Writer) -> int:
    return -1 if writer.rank is None else writer.rank


def _clean_copy(segment: Segment, scratch: Path) -> Segment:
    with open(scratch / segment.name, "wb") as copy:
        for text in read_lines(segment.path):
            copy.write(text if parse_line(text) else b"{}\n")
    return segment._replace(path=copy.name)


def _fold(
    segments: list[Segment], target: Path, scratch: Path, on_progress: Callable[[float], None]
) -> list[WriterRecord]:
    writers = sorted(
        {segment.writer for segment in segments},
        key=lambda w: (w.attempt, _rank(w), w.name),
    )
    records = [WriterRecord(name=w.name, attempt=w.attempt, rank=w.rank) for w in writers]
    index = {writer: number for number, writer in enumerate(writers)}
    buckets = 1 + sum(segment.size for segment in segments) // _BUCKET_BYTES
    with connect(_MEMORY_MB, scratch) as db:
        db.execute("SET preserve_insertion_order = false")
        _load(db, segments, [index[segment.writer] for segment in segments], buckets)
        counts = "SELECT writer, count(*) FILTER (whole), max(seq) FILTER (whole), count(*)"
        for writer, whole, last, lines in db.execute(f"{counts} FROM lines GROUP BY 1").fetchall():
            records[writer].events, records[writer].damaged_lines = whole, lines - whole
            records[writer].dropped = max((-1 if last is None else last) + 1 - whole, 0)
        for bucket in range(buckets):
            if buckets > 1:
                on_progress((1 + bucket) / (buckets + 2))
            db.execute(
                f"{'INSERT INTO rows' if bucket else 'CREATE TABLE rows AS'} {_rows(bucket)}"
            )
        db.execute("DROP TABLE lines")
        db.execute(
            f"""COPY (SELECT * FROM rows ORDER BY us, writers[1], seqs[1]) TO {literal(target)}
            (FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 30000)"""
        )
    return records


def _load(db: Connection, segments: list[Segment], writers: list[int], buckets: int) -> None:
    files = ", ".join(file_literal(segment.path) for segment in segments)
    rows = ", ".join(
        f"({number}, {writer}, {s.writer.attempt}, {_rank(s.writer)})"
        for number, (s, writer) in enumerate(zip(segments, writers, strict=True))
    )
    db.execute(
        f"""CREATE TABLE lines AS
        SELECT writer, attempt, rank, seq, us, step, kind, data::VARCHAR AS data,
            (hash(kind, step, data) % {buckets})::INTEGER AS bucket,
            coalesce(seq BETWEEN 0 AND {1 << 62} AND us BETWEEN 0 AND {1 << 62}
                AND kind IS NOT NULL AND starts_with(data, '{{'), false) AS whole
        FROM (
            SELECT *, file_index AS file FROM read_json([{files}], format = 'newline_delimited',
                columns = {{seq: 'BIGINT', us: 'BIGINT', step: 'BIGINT', kind: 'VARCHAR',
                    data: 'JSON'}},
                ignore_errors = true, hive_partitioning = false,
                maximum_object_size = {MAX_LINE_BYTES + 1})
        ) JOIN (VALUES {rows}) files(file, writer, attempt, rank) USING (file)"""
    )


def _rows(bucket: int) -> str:
    """The n-th time that a rank records something goes with the other ranks' n-th time."""
    return f"""
        SELECT us, attempt, step, kind, data,
            CASE WHEN kind = 'log' THEN coalesce(
                CASE data ->> 'level' {_LEVELS} END, TRY_CAST(data ->> 'levelno' AS INTEGER), 0
            ) END AS level,
            [m.rank FOR m IN members IF m.rank >= 0] AS ranks,
            [m.writer FOR m IN members] AS writers,
            [m.seq FOR m IN members] AS seqs,
            [m.us - us FOR m IN members] AS delays_us
        FROM (
            SELECT min(us) AS us, attempt, step, kind, data,
                list_sort(list({{writer: writer, rank: rank, seq: seq, us: us}})) AS members
            FROM (
                SELECT *, row_number() OVER (
                    PARTITION BY attempt, rank, kind, step, data ORDER BY writer, seq
                ) AS occurrence
                FROM lines WHERE whole AND bucket = {bucket}
            )
            GROUP BY attempt, step, kind, data, occurrence, rank < 0
        )"""
