"""Folds equal events of different ranks into one row, losing nothing."""

from collections.abc import Callable, Iterable
from pathlib import Path

import duckdb
import psutil

from distlog.events.codec import MAX_LINE_BYTES
from distlog.merge import levels, outlines, packing
from distlog.merge.database import Connection, connect, file_literal, literal
from distlog.merge.manifest import WriterRecord
from distlog.store.layout import RunError, Writer

_MEMORY_MB, _LARGE_MEMORY_MB = 440, 700
_LARGE_BYTES, _SLOW_BYTES = 1 << 30, 100 << 20
_BUCKET_EVENTS = 1_500_000  # DuckDB cannot spill the lists that it is building
OnProgress = Callable[[float], None]


def fold(
    lines: packing.Lines,
    large: Path | None,
    target: Path,
    scratch: Path,
    on_progress: OnProgress,
) -> list[WriterRecord]:
    """`large` is the file that says what each stub stands for."""
    size, writers = lines.size, in_order(lines.writers)
    report = on_progress if size > _SLOW_BYTES else lambda done: None
    memory_mb = _LARGE_MEMORY_MB if size > _LARGE_BYTES else _MEMORY_MB
    while True:
        try:
            with connect(memory_mb, scratch) as db:
                _load(db, lines, writers, scratch, report)
                return _fold(db, writers, large, target, report)
        except duckdb.OutOfMemoryException:
            # Hundreds of unequal, large events. More memory is better than no run.
            if (memory_mb := 2 * memory_mb) > psutil.virtual_memory().available >> 20:
                raise RunError("this machine has too little memory to merge the run.") from None


def in_order(writers: Iterable[Writer]) -> list[Writer]:
    """Returns each writer once, in the order by which the rows and the manifest number them."""
    return sorted(set(writers), key=lambda w: (w.attempt, _rank(w), w.name))


def _rank(writer: Writer) -> int:
    return -1 if writer.rank is None else writer.rank


def _fold(
    db: Connection, writers: list[Writer], large: Path | None, target: Path, report: OnProgress
) -> list[WriterRecord]:
    records = [WriterRecord.of(writer) for writer in writers]
    counts = "SELECT writer, count(key), max(seq) FILTER (key IS NOT NULL), count(*) FROM lines"
    for writer, whole, last, lines in db.execute(f"{counts} GROUP BY 1").fetchall():
        records[writer].events, records[writer].damaged_lines = whole, lines - whole
        records[writer].dropped = max((-1 if last is None else last) + 1 - whole, 0)
    outlines.resolve(db)
    report(0.35)
    _group_shared(db, lambda done: report(0.45 + 0.15 * done))
    _write(db, large, target)
    return records


def _read(path: Path, columns: str) -> str:
    return f"""read_json({file_literal(path)}, format = 'newline_delimited',
        columns = {{{columns}}}, ignore_errors = true, hive_partitioning = false,
        maximum_object_size = {MAX_LINE_BYTES + 1000})"""


def _load(
    db: Connection,
    lines: packing.Lines,
    writers: list[Writer],
    scratch: Path,
    report: OnProgress,
) -> None:
    """`key` is a hash of what folds, and null for a damaged line."""
    fields = {
        w: f'"writer":{n},"attempt":{w.attempt},"rank":{_rank(w)}' for n, w in enumerate(writers)
    }
    columns = """writer: 'INTEGER', attempt: 'INTEGER', rank: 'INTEGER',
        line: 'STRUCT(seq BIGINT, us BIGINT, step BIGINT, kind VARCHAR, data JSON)'"""
    db.execute("SET preserve_insertion_order = false")
    report(0.02)
    for number, (packed, done) in enumerate(packing.pack(lines, fields, scratch)):
        db.execute(
            f"""{"INSERT INTO lines" if number else "CREATE TABLE lines AS"}
            SELECT writer, attempt, rank, seq, us, step, kind, data::VARCHAR AS data,
                CASE WHEN seq IS NOT NULL AND us IS NOT NULL AND kind IS NOT NULL
                    AND starts_with(data, '{{')
                THEN hash(attempt, rank < 0, step, kind, data) END AS key
            FROM (SELECT writer, attempt, rank, line.* FROM {_read(packed, columns)})"""
        )
        report(0.02 + 0.3 * done)


def _group_shared(db: Connection, on_progress: OnProgress) -> None:
    """Only events that several ranks have are grouped, and by their keys, which is far quicker."""
    db.execute(
        """CREATE TABLE shared AS
        SELECT key, attempt, step, kind, data FROM (
            SELECT DISTINCT key, attempt, rank < 0, step, kind, data FROM lines SEMI JOIN (
                SELECT key FROM lines GROUP BY key HAVING min(rank) < max(rank)
            ) USING (key)
        ) QUALIFY count(*) OVER (PARTITION BY key) = 1;  -- a collision of hashes stays unfolded
        CREATE TABLE repeats AS
        SELECT key, writer, rank, seq, us FROM lines SEMI JOIN shared USING (key)"""
    )
    buckets = 1 + db.execute("SELECT count(*) FROM repeats").fetchall()[0][0] // _BUCKET_EVENTS
    for bucket in range(buckets):
        # The n-th time that a rank records something goes with the other ranks' n-th time.
        db.execute(
            f"""{"INSERT INTO folded" if bucket else "CREATE TABLE folded AS"}
            SELECT key, min(us) AS us,
                list_sort(list({{writer: writer, rank: rank, seq: seq, us: us}})) AS members
            FROM (
                SELECT *, row_number() OVER (PARTITION BY key, rank ORDER BY writer, seq) AS n
                FROM repeats WHERE key % {buckets} = {bucket}
            ) GROUP BY key, n"""
        )
        on_progress((bucket + 1) / buckets)
    db.execute("DROP TABLE repeats")


def _write(db: Connection, large: Path | None, target: Path) -> None:
    rows = """SELECT us, attempt, step, kind, data, writer, rank, seq, NULL AS members
        FROM lines ANTI JOIN shared USING (key) WHERE key IS NOT NULL
        UNION ALL
        SELECT us, attempt, step, kind, data, members[1].writer, 0, members[1].seq, members
        FROM folded JOIN shared USING (key)"""
    if large:
        rows = f"""SELECT events.* REPLACE (coalesce(large.data::VARCHAR, events.data) AS data)
            FROM ({rows}) events
            LEFT JOIN {_read(large, "stub: 'VARCHAR', data: 'JSON'")} large ON events.data = stub"""
    db.execute(
        f"""COPY (
            SELECT us, attempt, step, kind, data,
                {levels.STORED_SQL} AS level,
                CASE WHEN members IS NOT NULL THEN [m.rank FOR m IN members]
                    WHEN rank >= 0 THEN [rank] ELSE [] END AS ranks,
                coalesce([m.writer FOR m IN members], [writer]) AS writers,
                coalesce([m.seq FOR m IN members], [seq]) AS seqs,
                coalesce([m.us - us FOR m IN members], [0]) AS delays_us
            FROM (FROM ({rows}) ORDER BY us, writer, seq)
        ) TO {literal(target)} (
            FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 30000,
            PRESERVE_ORDER true
        )"""
    )
