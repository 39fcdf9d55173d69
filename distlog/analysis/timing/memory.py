"""Each rank's memory over time, and where it keeps rising."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from distlog.analysis.record import Record
from distlog.events import growth
from distlog.events.timing import MemoryPoint, MemorySeries
from distlog.merge.tables import Table

MEMORY = Table(
    "memory",
    (MemorySeries,),
    """SELECT attempt, rank, p[1] AS us, p[2] AS step, p[3] AS host_bytes, p[4] AS workers_bytes,
        p[5] AS available_bytes, p[6] AS cuda_allocated_bytes, p[7] AS cuda_reserved_bytes,
        e.limit_bytes, e.limited_by, e.cuda_limit_bytes
    FROM (SELECT *, unnest(e.points) AS p FROM (
        SELECT attempt, unnest(ranks) AS rank, from_json(data, '{"points": [["BIGINT"]],
            "limit_bytes": "BIGINT", "limited_by": "VARCHAR", "cuda_limit_bytes": "BIGINT"}') AS e
        FROM events
    )) ORDER BY attempt, rank, us""",
)
_POINT = ", ".join(MemoryPoint._fields)


class Peaks(msgspec.Struct):
    rank: int
    host_bytes: int
    workers_bytes: int
    limit_bytes: int  # shared by all of the host's or cgroup's processes
    limited_by: str
    cuda_allocated_bytes: int | None
    cuda_reserved_bytes: int | None
    cuda_limit_bytes: int | None


class MemoryRise(NamedTuple):
    rank: int
    growth: growth.Growth
    seconds_left: float  # with the rise of the ranks that share its limit
    peaks: Peaks


# What is shown of a point or of the peaks, and its field.
SIZES = {
    "host": "host_bytes",
    "workers": "workers_bytes",
    "CUDA allocated": "cuda_allocated_bytes",
    "CUDA reserved": "cuda_reserved_bytes",
}


def points(record: Record, attempt: int, ranks: str) -> Iterator[tuple[int, list[MemoryPoint]]]:
    """Reads the points rank by rank. `ranks` is a list or a query of them, in SQL."""
    query = f"""SELECT rank, {_POINT} FROM memory
        WHERE attempt = {attempt} AND rank IN ({ranks}) ORDER BY place"""
    for rank, rows in itertools.groupby(record.select(MEMORY, query), lambda row: row[0]):
        yield rank, [MemoryPoint._make(row[1:]) for row in rows]


def latest(record: Record, attempt: int) -> dict[int, MemoryPoint]:
    query = f"""SELECT DISTINCT ON (rank) rank, {_POINT} FROM memory
        WHERE attempt = {attempt} ORDER BY place DESC"""
    return {row[0]: MemoryPoint._make(row[1:]) for row in record.select(MEMORY, query)}


def peaks(record: Record, attempt: int) -> list[Peaks]:
    query = f"""SELECT rank, max(host_bytes), max(workers_bytes), arg_max(limit_bytes, place),
            arg_max(limited_by, place), nullif(max(cuda_allocated_bytes), 0),
            nullif(max(cuda_reserved_bytes), 0), arg_max(cuda_limit_bytes, place)
        FROM memory WHERE attempt = {attempt} GROUP BY rank ORDER BY rank"""
    return [Peaks(*row) for row in record.select(MEMORY, query)]


def highest(of_ranks: list[Peaks]) -> dict[str, tuple[int, Peaks]]:
    """Returns the highest peak and whose it is, by the names in SIZES."""
    found = {}
    for name, field in SIZES.items():
        sizes = [(getattr(one, field) or 0, one) for one in of_ranks]
        if any(size for size, _ in sizes):
            found[name] = max(sizes, key=lambda pair: pair[0])
    return found


def rises(record: Record, attempt: int) -> list[MemoryRise]:
    """The one that runs out first comes first."""
    hosts = record.manifest.attempt(attempt).hosts
    host_of = {rank: host for host, ranks in hosts.items() for rank in ranks}
    ranges = (f"max({size}) - min({size})" for size in SIZES.values())
    may_rise = f"""SELECT rank FROM memory WHERE attempt = {attempt} AND step IS NOT NULL
        GROUP BY rank HAVING greatest({", ".join(ranges)}) >= {growth.LEAST_BYTES}"""
    rising = [
        (rank, one)
        for rank, of_rank in points(record, attempt, may_rise)
        for one in growth.growths(of_rank)
    ]
    if not rising:
        return []
    rates = collections.defaultdict[str | None, float](float)
    for rank, one in rising:
        if one.kind != growth.CUDA:
            rates[host_of.get(rank)] += one.bytes_a_second
    found, limits = [], {one.rank: one for one in peaks(record, attempt)}
    for rank, one in rising:
        rate = one.bytes_a_second if one.kind == growth.CUDA else rates[host_of.get(rank)]
        if (left := one.left_bytes(limits[rank].cuda_limit_bytes)) is not None:
            found.append(MemoryRise(rank, one, left / rate, limits[rank]))
    return sorted(found, key=lambda rise: (rise.seconds_left, -rise.growth.bytes_a_second))
