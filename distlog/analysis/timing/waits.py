"""How much less than its peers each rank waited for collectives, in the steps that were timed."""

import json
from collections.abc import Collection
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.events.timing import TimeWindow
from distlog.merge.tables import Table

# The groups are added up: a rank that waits in one is late in the next through no fault of its own.
WAITS = Table(
    "waits",
    (TimeWindow,),
    """SELECT attempt, unnest(ranks) AS rank, TRY_CAST(w[1] AS BIGINT) AS step,
        w[2] ->> '$' AS clock, w[3]::DOUBLE AS step_ms,
        coalesce(list_sum((w[4] ->> '$.*')::DOUBLE[]), 0) AS waited_ms,
        TRY_CAST(w[5] AS DOUBLE) AS data_ms, TRY_CAST(w[6] AS DOUBLE) AS forward_ms,
        TRY_CAST(w[7] AS DOUBLE) AS backward_ms, TRY_CAST(w[8] AS DOUBLE) AS paused_ms,
        coalesce(TRY_CAST(w[9] AS DOUBLE), 0) AS cpu_wait_ms,
        TRY_CAST(w[10] AS DOUBLE) AS input_values
    FROM (SELECT *, unnest(from_json(data, '{"waits": [["JSON"]]}').waits) AS w FROM events
        WHERE contains(data, '"waits"'))""",
)
_RECENT_STEPS = 16  # the fewest that stand for the last part of a run


class Delays(NamedTuple):
    """One rank's delays among its peers, in the whole run or in its last part."""

    peers: int  # their place among the groups that were asked for
    is_recent: bool
    rank: int
    late_steps: int
    late_ms: float
    cpu_wait_ms: float  # in all the steps, late or not
    # The rest are the same for all the peers.
    steps: int
    total_ms: float
    delayed_steps: int  # in which any of them was late
    usual_cpu_wait_ms: float  # the median of the peers


def timed_steps(record: Record, attempt: int, clocks: list[str]) -> dict[int, int]:
    """Returns how many steps had their waits timed, by rank."""
    query = f"""SELECT rank, count(DISTINCT step) FROM waits
        WHERE attempt = {attempt} AND clock IN {clocks} GROUP BY rank"""
    return dict(record.select(WAITS, query))


def delays(
    record: Record,
    attempt: int,
    clocks: list[str],
    groups: list[list[int]],
    left_out: Collection[int],
    least_ms: float,
    least_share: float,
) -> list[Delays]:
    """Compares the steps that a whole group timed, less those `left_out`.

    A rank is late if it waited less than usual, by `least_ms` and by `least_share` of the step.
    """
    query = f"""
        WITH members AS (
            SELECT peers, unnest(ranks) AS rank FROM (
                SELECT unnest(groups) AS ranks, generate_subscripts(groups, 1) AS peers
                FROM (SELECT '{json.dumps(groups)}'::INTEGER[][] AS groups))
        ), timed AS (
            SELECT peers, rank, step, arg_max(step_ms, place) AS step_ms,
                arg_max(waited_ms, place) AS waited_ms, arg_max(cpu_wait_ms, place) AS cpu_wait_ms
            FROM waits JOIN members USING (rank)
            WHERE attempt = {attempt} AND clock IN {clocks} GROUP BY peers, rank, step
        ), usual AS (
            -- This is the upper quartile, since up to half of the ranks may be late.
            SELECT peers, step, list_sort(list(step_ms))[size * 3 // 4 + 1] AS length_ms,
                list_sort(list(waited_ms))[size * 3 // 4 + 1] AS usual_ms,
                greatest({least_ms}, {least_share} * length_ms) AS least_ms,
                quantile_disc(cpu_wait_ms, 0.5) AS usual_cpu_wait_ms,
                usual_ms - min(waited_ms) >= least_ms AS is_delayed
            FROM timed JOIN (SELECT peers, count(DISTINCT rank) AS size FROM timed GROUP BY peers)
                USING (peers)
            WHERE step NOT IN (SELECT unnest('{list(left_out)}'::BIGINT[]))
            GROUP BY peers, step, size HAVING count(*) = size AND size > 1
        ), spans AS (
            SELECT *, false AS is_recent FROM usual UNION ALL
            SELECT *, true FROM usual
            QUALIFY row_number() OVER (PARTITION BY peers ORDER BY step DESC)
                <= greatest(count(*) OVER (PARTITION BY peers) // 4, {_RECENT_STEPS})
        )
        SELECT * FROM (
            SELECT peers, is_recent, rank, count_if(is_late) AS late_steps,
                sum(usual_ms - waited_ms) FILTER (is_late), sum(cpu_wait_ms)
            FROM (SELECT *, usual_ms - waited_ms >= least_ms AS is_late
                FROM timed JOIN spans USING (peers, step))
            GROUP BY peers, is_recent, rank HAVING late_steps > 0
        ) JOIN (
            SELECT peers, is_recent, count(*), sum(length_ms), count_if(is_delayed),
                sum(usual_cpu_wait_ms)
            FROM spans GROUP BY peers, is_recent
        ) USING (peers, is_recent) ORDER BY peers, is_recent, rank"""
    return [Delays(*row) for row in record.select(WAITS, query)]
