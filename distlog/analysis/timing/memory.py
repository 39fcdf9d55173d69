"""Each rank's memory over time, and where it keeps rising."""

import collections
from typing import NamedTuple

import msgspec

from distlog.analysis.record import Record
from distlog.events import growth
from distlog.events.timing import MemoryPoint, MemorySeries


class RankMemory(msgspec.Struct, kw_only=True):
    attempt: int
    rank: int
    points: list[MemoryPoint]
    limit_bytes: int  # shared by all of the host's or cgroup's processes
    limited_by: str
    cuda_limit_bytes: int | None


class Peaks(msgspec.Struct, kw_only=True):
    rank: int
    host_bytes: int
    workers_bytes: int
    limit_bytes: int
    limited_by: str
    cuda_allocated_bytes: int | None
    cuda_reserved_bytes: int | None
    cuda_limit_bytes: int | None


class Rise(NamedTuple):
    rank: int
    growth: growth.Growth
    seconds_left: float  # with the rise of the ranks that share its limit


# What is shown of a point or of the peaks, and its field.
SIZES = {
    "host": "host_bytes",
    "workers": "workers_bytes",
    "CUDA allocated": "cuda_allocated_bytes",
    "CUDA reserved": "cuda_reserved_bytes",
}


def all_memory(record: Record) -> list[RankMemory]:
    events = collections.defaultdict(list)
    for event in record.typed(MemorySeries):
        for rank in event.ranks if event.data.points else ():
            events[event.attempt, rank].append(event.data)
    return [
        RankMemory(
            attempt=attempt,
            rank=rank,
            points=sorted((point for one in own for point in one.points), key=lambda p: p.us),
            limit_bytes=own[-1].limit_bytes,
            limited_by=own[-1].limited_by,
            cuda_limit_bytes=own[-1].cuda_limit_bytes,
        )
        for (attempt, rank), own in sorted(events.items())
    ]


def of_attempt(record: Record, attempt: int) -> list[RankMemory]:
    return [one for one in record.derived(all_memory) if one.attempt == attempt]


def peaks(record: Record, attempt: int) -> list[Peaks]:
    return [
        Peaks(
            rank=one.rank,
            host_bytes=max(point.host_bytes for point in one.points),
            workers_bytes=max(point.workers_bytes for point in one.points),
            limit_bytes=one.limit_bytes,
            limited_by=one.limited_by,
            cuda_allocated_bytes=max(p.cuda_allocated_bytes or 0 for p in one.points) or None,
            cuda_reserved_bytes=max(p.cuda_reserved_bytes or 0 for p in one.points) or None,
            cuda_limit_bytes=one.cuda_limit_bytes,
        )
        for one in of_attempt(record, attempt)
    ]


def highest(of_ranks: list[Peaks]) -> dict[str, tuple[int, Peaks]]:
    """By the names in SIZES: the highest peak, and whose it is."""
    found = {}
    for name, field in SIZES.items():
        sizes = [(getattr(one, field) or 0, one) for one in of_ranks]
        if any(size for size, _ in sizes):
            found[name] = max(sizes, key=lambda pair: pair[0])
    return found


def rises(record: Record, attempt: int) -> list[Rise]:
    """The one that runs out first comes first."""
    hosts = next(one.hosts for one in record.manifest.attempts if one.number == attempt)
    host_of = {rank: host for host, ranks in hosts.items() for rank in ranks}
    rising = [
        (own, one) for own in of_attempt(record, attempt) for one in growth.growths(own.points)
    ]
    rates = collections.defaultdict[str | None, float](float)
    for own, one in rising:
        if one.kind != growth.CUDA:
            rates[host_of.get(own.rank)] += one.bytes_a_second
    found = []
    for own, one in rising:
        rate = one.bytes_a_second if one.kind == growth.CUDA else rates[host_of.get(own.rank)]
        if (left := one.left_bytes(own.cuda_limit_bytes)) is not None:
            found.append(Rise(own.rank, one, left / rate))
    return sorted(found, key=lambda rise: (rise.seconds_left, -rise.growth.bytes_a_second))
