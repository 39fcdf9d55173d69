"""Chooses the ranks whose series are read, where those of all ranks would not fit in memory.

They are evenly spread ones, and those that stand out. DuckDB finds these among all ranks.
"""

from pathlib import Path
from typing import Any, NamedTuple

from distlog.events.collectives import WaitTimes
from distlog.events.job import Exit, Steps, Waits
from distlog.events.learning import Batch, Checksums
from distlog.events.measured import Phases, Served
from distlog.events.metrics import LOSS, MetricValues
from distlog.events.timing import COMMUNICATION, MemorySeries, TimeWindow
from distlog.merge.database import connect, literal
from distlog.merge.manifest import Manifest
from distlog.merge.rows import Rows, Typed

_SERIES = (
    Batch,
    Checksums,
    MemorySeries,
    MetricValues,
    Phases,
    Served,
    Steps,
    TimeWindow,
    Waits,
    WaitTimes,
)
_KINDS = frozenset(kind.kind for kind in _SERIES)
_MOST_EVENTS = 100_000  # about 300 MB, with what is made of them
_MEMORY_MB = 1000
_FEWEST_RANKS, _NEIGHBOURS, _OUTLIERS = 64, 8, 8

# By kind: the fields to read, and what is highest on a rank that stands out.
_SCORES = (
    (
        TimeWindow,  # it waits least, so it is the slowest
        '{"spent_ms": ["DOUBLE"]}',
        f"-sum(e.spent_ms[{COMMUNICATION + 1}]) / sum(list_sum(e.spent_ms))",
    ),
    (
        WaitTimes,
        '{"steps": [["DOUBLE"]]}',
        "-sum(list_sum([s[3] FOR s IN e.steps])) / sum(list_sum([s[2] FOR s IN e.steps]))",
    ),
    (
        MemorySeries,
        '{"points": [["DOUBLE"]]}',
        "max(list_max([p[3] + p[4] + coalesce(p[6], 0) FOR p IN e.points]))",
    ),
    (Checksums, '{"model": "BIGINT"}', "sum(1 / peers)"),  # few ranks have the same weights
    (Served, '{"ids": "MAP(VARCHAR, DOUBLE)"}', "avg(list_sum(map_values(e.ids)))"),
)
_METRICS = '{"series": [{"source": "VARCHAR", "points": [["DOUBLE"]], "windows": [["DOUBLE"]]}]}'


class Skim(NamedTuple):
    ranks: frozenset[int]
    world_size: int

    @property
    def text(self) -> str:
        return (
            f"times, memory and metrics were read for {len(self.ranks):,} of {self.world_size:,}"
            " ranks: evenly spread ones, and those that stand out."
        )

    @property
    def sql(self) -> str:
        """True for each row that may be needed."""
        kinds, ranks = ", ".join(map(literal, _KINDS)), ", ".join(map(str, self.ranks))
        return f"(kind NOT IN ({kinds}) OR len(ranks) > 1 OR ranks[1] IN ({ranks}))"

    def keeps(self, event: Typed[Any]) -> bool:
        """Takes out of it what is of the other ranks' series, and says whether any is left."""
        data = event.data
        if isinstance(data, Exit) and data.state and data.rank not in self.ranks:
            data.state.metrics, data.state.open_windows = [], []
        if data.kind not in _KINDS:
            return True
        event.ranks = sorted(self.ranks.intersection(event.ranks))
        return bool(event.ranks)


def choose(events: Path, manifest: Manifest) -> Skim | None:
    """None where all can be read."""
    world_size = manifest.most_ranks
    if world_size <= 2 * _FEWEST_RANKS or manifest.events <= _MOST_EVENTS:
        return None
    with connect(_MEMORY_MB) as db:  # of its own, whose memory is then free again
        return _choose(Rows(db, events), world_size)


def _choose(rows: Rows, world_size: int) -> Skim | None:
    counting = f"SELECT sum(len(ranks)) FROM {rows.source} WHERE kind IN {tuple(_KINDS)}"
    [(events,)] = rows.fetch(counting)
    if (events or 0) <= _MOST_EVENTS:
        return None
    # Neighbours, since some findings compare the ranks of one node or small group.
    blocks = max(world_size * _MOST_EVENTS // events, _FEWEST_RANKS) // _NEIGHBOURS
    starts = (world_size * block // blocks // _NEIGHBOURS * _NEIGHBOURS for block in range(blocks))
    spread = {start + place for start in starts for place in range(_NEIGHBOURS)}
    queries = [_highest(rows, kind.kind, fields, score) for kind, fields, score in _SCORES]
    queries.append(_oddest_losses(rows))
    outliers = {rank for query in queries for (rank,) in rows.fetch(query)}
    return Skim(frozenset(spread | outliers), world_size)


def _events(rows: Rows, kind: str, fields: str) -> str:
    return f"""(SELECT unnest(ranks) AS rank, len(ranks) AS peers, attempt,
        from_json(data, '{fields}') AS e FROM {rows.source} WHERE kind = '{kind}')"""


def _highest(rows: Rows, kind: str, fields: str, score: str) -> str:
    return f"""SELECT rank FROM {_events(rows, kind, fields)} GROUP BY attempt, rank
        ORDER BY {score} DESC NULLS LAST, rank LIMIT {_OUTLIERS}"""


def _oddest_losses(rows: Rows) -> str:
    """A spike spreads to all ranks through the weights, so the first ones to have it count."""
    return f"""
        WITH losses AS (
            SELECT attempt, rank, unnest([[p[1], p[3]] FOR p IN coalesce(s.points, [])]
                || [[w[2], w[7]] FOR w IN coalesce(s.windows, [])]) AS loss
            FROM (SELECT attempt, rank, unnest(e.series) AS s
                FROM {_events(rows, MetricValues.kind, _METRICS)})
            WHERE s.source = '{LOSS}'
        )
        SELECT rank FROM (
            -- NaN is above every number here, and so is the highest.
            SELECT arg_max(rank, loss[2]) AS rank, loss[1] AS step,
                max(loss[2]) / abs(approx_quantile(loss[2], 0.5) FILTER (isfinite(loss[2]))) AS odd
            FROM losses GROUP BY attempt, step
        ) ORDER BY odd DESC NULLS LAST, step LIMIT {_OUTLIERS}"""
