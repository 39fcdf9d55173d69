"""Gives a note instead of a warning about speed, if waits for a CPU explain the lost time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from distlog.analysis.findings.check import CannotTell
from distlog.analysis.findings.finding import NOTE, Finding
from distlog.analysis.record import Record
from distlog.analysis.timing.times import TIMES
from distlog.analysis.wording import duration, listing, number
from distlog.events.ranks import name_ranks

_Find = Callable[[Record], Iterator[Finding]]
_CODE = "uneven_work"
_TOO_BUSY = "time was lost, but the host was too busy to tell whether the job lost it"


class _CpuWait(NamedTuple):
    rank: int
    steps: int
    stepping_ms: float
    thread_ms: float
    workers_ms: float


def unknown_if_busy(find: _Find) -> _Find:
    """A check that gave the note has seen lost time, and so is not clear."""

    def find_or_give_up(record: Record) -> Iterator[Finding]:
        was_busy = False
        for finding in find(record):
            was_busy = was_busy or finding.code == _CODE
            yield finding
        if was_busy:
            raise CannotTell(_TOO_BUSY)

    return find_or_give_up


def notes(record: Record) -> Iterator[Finding]:
    """Yields the same note whichever check asks, so that the job gets it once."""
    attempt = record.manifest.attempts[-1]
    query = f"""SELECT rank, sum(steps), sum(stepping_ms), sum(cpu_wait_ms) AS thread_ms,
            sum(workers_cpu_wait_ms) AS workers_ms
        FROM times WHERE attempt = {attempt.number} AND is_steady GROUP BY rank
        HAVING sum(steps) > 0 AND thread_ms + workers_ms > 0
        ORDER BY thread_ms + workers_ms DESC, rank"""
    if not (waits := [_CpuWait(*row) for row in record.select(TIMES, query)]):
        return
    worst = waits[0]
    like_it_ms = (worst.thread_ms + worst.workers_ms) / 2
    ranks = {one.rank for one in waits if one.thread_ms + one.workers_ms >= like_it_ms}
    hosts = [host for host, there in attempt.hosts.items() if ranks.intersection(there)]
    who, waited_ms = name_ranks(ranks), max(worst.thread_ms, worst.workers_ms)
    waited_ms = min(waited_ms, worst.stepping_ms)  # workers also wait between the steps
    if worst.workers_ms > worst.thread_ms:
        who = f"the DataLoader workers of {who}"
    yield Finding(
        code=_CODE,
        severity=NOTE,
        attempt=attempt.number,
        summary=f"the host was busy: {who} waited for a CPU that other processes held, for up to"
        f" {number(waited_ms / worst.steps)} ms of each"
        f" {number(worst.stepping_ms / worst.steps)} ms step.",
        evidence=[
            f"The kernel counted {duration(waited_ms / 1000)} of such waits for rank {worst.rank}.",
            *([f"Host: {listing(hosts)}."] if hosts else []),
        ],
        advice="Check what else runs on the host, or give the job more cores. The job's own ranks"
        " and workers also compete for them.",
    )
