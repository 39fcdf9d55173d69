"""Writes job.log, the run as one readable text file."""

import shlex
import time
from collections.abc import Iterator

from distlog.events.ranks import name_ranks
from distlog.merge.lines import FOR_PEOPLE, Entry, fold_numbers, printable
from distlog.merge.manifest import Manifest
from distlog.merge.rows import Rows

_HEAD_ROWS, _TAIL_ROWS = 2_000, 6_000


def render(manifest: Manifest, rows: Rows) -> bytes:
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(manifest.created))
    head = f"# {manifest.name}, started {started}\n# {shlex.join(manifest.command)}\n"
    head += "# {a|b} are the ranks' values in rank order, and {a..b} their range.\n"
    return "".join([printable(head), *_body(manifest, rows), *_ending(manifest)]).encode()


def _body(manifest: Manifest, rows: Rows) -> Iterator[str]:
    shown = f"FROM {rows.source} WHERE {FOR_PEOPLE}"
    [(total,)] = rows.db.execute(f"SELECT count(*) {shown}").fetchall()
    left_out, parts = total - _HEAD_ROWS - _TAIL_ROWS, [(FOR_PEOPLE, "")]
    if left_out > 0:
        # By time as well, so that DuckDB skips the middle of the file.
        last = f"SELECT us, file_row_number AS n {shown} ORDER BY n DESC LIMIT {_TAIL_ROWS}"
        [(us, first)] = rows.db.execute(f"SELECT min(us), min(n) FROM ({last})").fetchall()
        tail = f"{FOR_PEOPLE} AND us >= {us} AND file_row_number >= {first}"
        parts = [(FOR_PEOPLE, f"LIMIT {_HEAD_ROWS}"), (tail, "")]
    attempt = 0 if len(manifest.attempts) < 2 else None
    for number, part in enumerate(parts):
        if number:
            yield f"# {left_out:,} lines are left out here; `distlog logs` prints them all.\n"
        events = rows.events(*part)
        entries = (Entry.of(e.time, e.attempt, e.ranks, e.step, e.kind, e.data) for e in events)
        for entry in sorted(fold_numbers(entries), key=lambda entry: entry.attempt):
            if entry.attempt != attempt:
                attempt = entry.attempt
                yield f"# attempt {attempt}\n"
            yield entry.log_text()


def _ending(manifest: Manifest) -> Iterator[str]:
    for attempt in manifest.attempts:
        prefix = f"# attempt {attempt.number}: " if len(manifest.attempts) > 1 else "# "
        for code in dict.fromkeys(attempt.exit_codes.values()):
            ranks = [rank for rank, theirs in attempt.exit_codes.items() if theirs == code]
            how = "an unknown code" if code is None else f"code {code}"
            yield f"{prefix}{name_ranks(ranks)} exited with {how}\n"
    if not manifest.complete:
        yield "# The record is incomplete; `distlog doctor` says what is missing.\n"
