"""incomplete: some files of the run are not as distlog wrote them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISREG

from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import WARNING, Finding
from distlog.analysis.record import Record
from distlog.analysis.wording import count, size
from distlog.events.ranks import MAX_RANK, name_ranks
from distlog.store import layout, memory_samples, progress
from distlog.store.files import MAX_STATE_BYTES
from distlog.store.layout import Writer

_STATE_SUFFIXES = (progress.SUFFIX, progress.FAULT_SUFFIX, memory_samples.SUFFIX)
_LISTED = 10


def find(record: Record) -> Iterator[Finding]:
    if problems := [*_in_manifest(record), *_in_spools(record)]:
        others = f" and {count(len(problems) - 1, 'other fault')}" if len(problems) > 1 else ""
        yield Finding(
            code="incomplete",
            severity=WARNING,
            summary=f"the run's files are damaged: {problems[0]}{others}.",
            evidence=problems[1:_LISTED],
            advice="The other files were read. Check the disk, or copy the run again.",
        )


def _in_manifest(record: Record) -> Iterator[str]:
    if record.manifest.damage:
        yield f"{layout.MANIFEST} {record.manifest.damage}, so the start time is an estimate"
    for attempt in record.manifest.attempts:
        if attempt.stray_ranks:
            ranks = name_ranks(attempt.stray_ranks)
            yield f"some files belong to {ranks}, though the world size was {attempt.world_size}"


def _in_spools(record: Record) -> Iterator[str]:
    for name, path in record.files.items():
        with contextlib.suppress(OSError):  # a running job has removed it
            if layout.is_spool_file(name) and (problem := _problem(record, name, path)):
                yield f"{name} {problem}"


def _problem(record: Record, name: str, path: str) -> str | None:
    stat, writer = os.stat(path), Writer.of(name)
    if not S_ISREG(stat.st_mode):
        return "is not a regular file"
    if writer and (writer.rank or 0) >= MAX_RANK:
        return f"was left out, since a job has at most {MAX_RANK:,} ranks"
    if name.endswith(_STATE_SUFFIXES) and stat.st_size > MAX_STATE_BYTES:
        return f"is {size(stat.st_size)}, far more than distlog writes"
    # An empty one comes of a full disk, or of a rank that has only just begun.
    lacks_state = name.endswith(progress.SUFFIX) and stat.st_size and writer not in record.states
    if lacks_state and not record.is_running and not progress.read_state(Path(path)):
        return "cannot be read"
    return None


CHECK = Check(Stage.RECORD, find, {"incomplete": Scope((), "no file is damaged")})
