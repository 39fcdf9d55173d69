"""The table of metrics, from each rank's events and from what still waited when it ended."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from distlog.analysis.failures import endings
from distlog.analysis.record import Record
from distlog.events.codec import MAX_NUMBER
from distlog.events.job import RankState
from distlog.events.metrics import (
    AUTOMATIC,
    LOSS,
    SCALER,
    SKIPPED_STEPS,
    MetricName,
    MetricValues,
    Window,
)
from distlog.merge.tables import Table


def _waiting(record: Record) -> Iterator[dict[str, Any]]:
    """Yields the values in each rank's progress record, in the shape of an event."""
    names = collections.defaultdict(list)
    for event in record.typed(MetricName):
        for rank in event.ranks:
            names[event.attempt, rank].append(event.data)
    for outcome in record.derived(endings.by_attempt):
        attempt = outcome.attempt.number
        for rank, ending in outcome.ranks.items():
            if not ending.state:
                continue
            named = {n.number: {"name": n.name, "source": n.source} for n in names[attempt, rank]}
            if parts := _parts(ending.state, named):
                yield {"attempt": attempt, "ranks": [rank], "data": {"series": parts}}


def _parts(state: RankState, named: dict[int, dict[str, Any]]) -> list[dict[str, Any]]:
    """Consecutive values share a part, since each part is a row for DuckDB."""
    parts, next_serial = [], dict.fromkeys(named, 0)
    for number, serial, window in state.open_windows:
        if number in named and serial >= next_serial[number]:
            next_serial[number] = serial + window.values
            parts.append(named[number] | {"serial": serial, "windows": [window]})
    latest: dict[int, list[tuple[int, int, float]]] = {}
    for one in state.metrics:
        if one.number in named and one.serial >= next_serial[one.number]:
            points = latest.get(one.number)
            # The query sorts a part by time, and counts the serials from its first.
            if not points or one.serial > next_serial[one.number] or one.us <= points[-1][1]:
                points = latest[one.number] = []
                parts.append(named[one.number] | {"serial": one.serial, "points": points})
            points.append((one.step, one.us, one.value))
            next_serial[one.number] = one.serial + 1
    return parts


# A row is one value, or the mean of `count` values. distlog's metrics come first, then by name.
METRICS = Table(
    "metrics",
    (MetricValues, MetricName),
    f"""
    WITH parts AS MATERIALIZED (
        SELECT row, part, attempt, unnest(ranks) AS rank, s.name, s.source, s.serial,
            list_sort([[p[2], p[1], p[1], 1, p[3], p[3], p[3]] FOR p IN coalesce(s.points, [])]
                || [[w[3], w[2], w[1], w[4], w[5], w[6], w[7]] FOR w IN coalesce(s.windows, [])]
            ) AS windows
        FROM (
            SELECT row, attempt, ranks, unnest(e.series) AS s,
                generate_subscripts(e.series, 1) AS part
            FROM (SELECT *, from_json(data, '{{"series": [{{"name": "VARCHAR", "source": "VARCHAR",
                "serial": "BIGINT", "points": [["DOUBLE"]], "windows": [["DOUBLE"]]}}]}}') AS e
                FROM events)
        )
    ), series AS (
        SELECT attempt, rank, name, source,
            arg_max(serial + list_sum([w[4] FOR w IN windows]), row) AS written,
            min(source) OVER (PARTITION BY name) = max(source) OVER (PARTITION BY name)
                OR source IN {AUTOMATIC} AS keeps_name
        FROM parts GROUP BY attempt, rank, name, source
    )
    SELECT name, source, attempt, rank, w[3]::BIGINT AS first_step, w[2]::BIGINT AS step,
        w[1]::BIGINT AS us, w[4]::BIGINT AS count, w[5] AS value, w[6] AS min, w[7] AS max
    FROM (
        SELECT if(keeps_name, name, source || '/' || name) AS name, source, attempt, rank, row,
            part, unnest(windows) AS w, generate_subscripts(windows, 1) AS position, serial, written
        FROM parts JOIN series USING (attempt, rank, name, source)
    ) WHERE greatest(abs(w[1]), abs(w[2]), abs(w[3]), w[4]) < {MAX_NUMBER} AND w[4] >= 1
        -- A kill may come between a batch's event and the clearing of its values.
        AND (row IS NOT NULL OR serial >= coalesce(written, 0) - position + 1)
    ORDER BY list_position({list(AUTOMATIC)}, source), name, attempt, rank, row, part, position""",
    _waiting,
)


class Metric(NamedTuple):
    """One metric of one attempt, over its ranks."""

    name: str
    source: str
    attempt: int
    ranks: list[int]
    first_step: int
    last_step: int
    values: int  # on the rank with most
    first: float  # this and the next are means of the ranks
    last: float
    min: float  # this and the next are over the finite values
    max: float


class MetricSeries(NamedTuple):
    """One rank's values of one metric. A single value is a window of one."""

    name: str
    source: str
    attempt: int
    rank: int
    windows: list[Window]


class Spread(NamedTuple):
    """All ranks' values in some steps."""

    step: int
    mean: float  # not finite if any value is not
    min: float
    max: float
    # The steps that it covers. `step` is the last, or else the first whose value is not finite.
    first_step: int = 0
    last_step: int = 0


_FINITE_RANGE = """coalesce(min(min) FILTER (isfinite(value)), 'NaN'),
    coalesce(max(max) FILTER (isfinite(value)), 'NaN')"""
# The weights are scaled down, so that a sum of huge values stays finite.
MEAN_OF_SPAN = """coalesce(
    arg_min(value, place) FILTER (NOT isfinite(value)), weighted_avg(value, count / pow(2, 40)))"""


def all_metrics(record: Record, where: str = "true") -> list[Metric]:
    query = f"""
        SELECT name, source, attempt, list(rank ORDER BY rank), min(first_step), max(step),
            max(count), avg(first), avg(last), {_FINITE_RANGE}
        FROM (
            SELECT name, source, attempt, rank, min(first_step) AS first_step, max(step) AS step,
                sum(count) AS count, arg_min(value, place) AS first, arg_max(value, place) AS last,
                min(min) FILTER (isfinite(value)) AS min, max(max) FILTER (isfinite(value)) AS max,
                min(value) FILTER (isfinite(value)) AS value, min(place) AS place
            FROM metrics WHERE {where} GROUP BY name, source, attempt, rank
        ) GROUP BY name, source, attempt ORDER BY min(place)"""
    return [Metric(*row) for row in record.select(METRICS, query)]


def losses(record: Record, attempt: int) -> list[Metric]:
    return [m for m in record.derived(all_metrics) if (m.source, m.attempt) == (LOSS, attempt)]


def trained_steps(record: Record, attempt: int) -> int:
    """Returns how many steps have a loss."""
    return max((loss.values for loss in losses(record, attempt)), default=0)


def skipped_steps(record: Record, attempt: int) -> float:
    """Returns how many steps a GradScaler skipped, on the rank that skipped most."""
    key, metrics = (SKIPPED_STEPS, SCALER, attempt), record.derived(all_metrics)
    return next((m.max for m in metrics if (m.name, m.source, m.attempt) == key), 0)


def each_series(record: Record, where: str = "true") -> Iterator[MetricSeries]:
    """Reads the series one by one, so that only one is in memory."""
    query = f"""SELECT name, source, attempt, rank, first_step, step, us, count, value, min, max
        FROM metrics WHERE {where} ORDER BY place"""
    for key, rows in itertools.groupby(record.select(METRICS, query), lambda row: row[:4]):
        yield MetricSeries._make([*key, [Window._make(row[4:]) for row in rows]])


def in_spans(most: int, where: str) -> str:
    """Selects rows of metrics, with their `span`: one of at most so many equal spans of steps."""
    return f"""(SELECT *, (step - start) // width AS span FROM (FROM metrics WHERE {where}) JOIN (
        SELECT name, attempt, min(step) AS start, (max(step) - start) // {most} + 1 AS width
        FROM metrics WHERE {where} GROUP BY name, attempt
    ) USING (name, attempt))"""


def across_ranks(
    record: Record, most: int, where: str = "true"
) -> dict[tuple[str, int], list[Spread]]:
    """Divides each metric into at most so many equal spans of steps, by name and attempt.

    Each span keeps its extremes, and so any spike.
    """
    query = f"""
        SELECT name, attempt, coalesce(min(first_step) FILTER (NOT isfinite(value)), max(step)),
            {MEAN_OF_SPAN}, {_FINITE_RANGE}, min(first_step), max(step)
        FROM {in_spans(most, where)} GROUP BY name, attempt, span ORDER BY min(step)"""
    spreads = collections.defaultdict(list)
    for name, attempt, *figures in record.select(METRICS, query):
        spreads[name, attempt].append(Spread(*figures))
    return spreads


def wants_log_scale(low: float, high: float) -> bool:
    """On a linear scale, one spike would flatten all the rest."""
    return low > 0 and high > 100 * low
