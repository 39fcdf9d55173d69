"""The table of each rank's time: a row is a stretch of steps, divided into parts that add up.

On a GPU the parts of a step are those of its compute stream. What no wrapper measured is divided as
the looks at the stack were. Lists of parts are in the order of PARTS, and SQL counts from 1.
"""

import collections
from collections.abc import Iterable

from distlog.analysis.record import Record
from distlog.analysis.timing.device_clock import ON_DEVICE
from distlog.events.timing import (
    BESIDE_A_STEP,
    COMMUNICATION,
    COMPILE,
    COMPUTE,
    DATA,
    DEVICE,
    EVALUATION,
    HOST,
    IN_A_STEP,
    OTHER,
    PARTS,
    TimeWindow,
)
from distlog.merge.tables import Table

Line = tuple[int, str]  # a part, and a line of the user's code
_ENOUGH_LOOKS = 8  # a stretch with fewer borrows those of the stretches that are like it
_STARTUP_WINDOWS = 2  # the first step is in a window with no higher number
_PAUSE_MS = (
    20  # the shortest evaluation, checkpoint or compile that other ranks are taken to wait for
)
_PAUSED_STEPS = 2  # the most steps that wait for one
_STARTUP_PARTS = (OTHER, COMPUTE, COMMUNICATION)  # up to the end of the first step


def _each(template: str, parts: Iterable[int] = range(len(PARTS)), between: str = ", ") -> str:
    """Repeats a piece of SQL for each part, with its `name`, its `number` and its `index`."""
    return between.join(template.format(name=PARTS[p], number=p, index=p + 1) for p in parts)


def _likeness(part: int | str) -> str:
    """Stretches whose steps spend about as long in a part most likely do the same there."""
    size = f"round(log2(greatest(host_ms[{part} + 1] / greatest(steps, 1), 1)) / 2)"
    return f"(2 * {size} + (host_ms[{EVALUATION} + 1] > 0)::INTEGER)"


_WINDOWS = f"""
    decoded AS (
        SELECT row, attempt, ranks, step, from_json(data, '{{
            "number": "BIGINT", "end_us": "BIGINT", "steps": "BIGINT", "spent_ms": ["DOUBLE"],
            "lengths_ms": ["DOUBLE"], "longest_ms": "DOUBLE", "samples": "BIGINT",
            "phases_ms": "JSON", "pipeline_ms": "JSON", "pipeline_steps": "BIGINT",
            "sampled": [["VARCHAR"]], "looks": "BIGINT", "waiting_looks": "BIGINT",
            "cpu_wait_ms": "DOUBLE", "workers_cpu_wait_ms": "DOUBLE",
            "pauses": [["VARCHAR"]], "pauses_ms": "MAP(VARCHAR, DOUBLE)",
            "device_steps": [["JSON"]]}}') AS e
        FROM events
    ), parsed AS (
        -- A WHERE would be pushed down, and decode each event again.
        SELECT row, attempt, step, unnest(e),
            unnest(if(len(e.spent_ms) BETWEEN {COMPILE} AND {len(PARTS)}, ranks, [])) AS rank
        FROM decoded
    ), stored AS MATERIALIZED (
        SELECT * EXCLUDE (spent_ms, sampled),
            [greatest(ms, 0) FOR ms IN list_resize(spent_ms, {len(PARTS)}, 0)] AS host_ms,
            greatest(coalesce(step, 0) - steps + 1, 0) AS first_step,
            [{{measured: TRY_CAST(s[1] AS INTEGER), told: TRY_CAST(s[2] AS INTEGER), line: s[3],
                looks: TRY_CAST(s[4] AS BIGINT), ms: TRY_CAST(s[5] AS DOUBLE)}} FOR s IN sampled
            ] AS sampled
        FROM parsed
    ), startups AS MATERIALIZED (
        -- A window function would copy every column of `stored`, so it is given only these.
        SELECT row, rank,
            -- A rank may be several processes in turn, and an excerpt may lack the first windows.
            number <= 0 OR coalesce(
                lag(CASE WHEN steps > 0 THEN false WHEN number <= 0 THEN true END IGNORE NULLS)
                    OVER so_far,
                (first(number) OVER so_far > {_STARTUP_WINDOWS}) IS NOT true
            ) AS is_startup
        FROM (SELECT row, attempt, rank, number, steps FROM stored)
        WINDOW so_far AS (PARTITION BY attempt, rank ORDER BY row)
    ), windows AS NOT MATERIALIZED (FROM stored LEFT JOIN startups USING (row, rank))"""

# A `share` is the part of the unmeasured time that the stack tells to be data, compute and so on.
_SHARES = f"""
    looks AS MATERIALIZED (
        -- The parts add up to the looks: in a pool, a window with few looks must not count most.
        SELECT *, {_each("{name}_ms * looks / ms AS {name}")} FROM (
            SELECT row, rank, attempt, any_value(likeness) AS likeness, sum(s.looks) AS looks,
                sum(s.ms) AS ms, {_each("sum(if(s.told = {number}, s.ms, 0)) AS {name}_ms")}
            FROM (SELECT row, rank, attempt, {_likeness(OTHER)} AS likeness, unnest(sampled) AS s
                FROM stored)
            WHERE s.measured = {OTHER} AND s.told BETWEEN 0 AND {len(PARTS) - 1}
            GROUP BY row, rank, attempt
        ) WHERE ms > 0 AND looks > 0
    ), seen AS (
        SELECT row, rank, [{_each("{name} / looks")}] AS shares
        FROM looks WHERE looks >= {_ENOUGH_LOOKS}
    ), pooled AS (
        SELECT attempt, rank, likeness, [{_each("sum({name}) / sum(looks)")}] AS shares
        FROM looks GROUP BY attempt, rank, likeness
    )"""

_BESIDE_MS = _each("spent_ms[{index}]", BESIDE_A_STEP, " + ")
_TOLD = f"""if(index = {OTHER} + 1, ms - data_base_ms * data_share - rest_base_ms * rest_share, ms)
    + shares[index] * if(index = {DATA} + 1, data_base_ms, rest_base_ms)"""

TIMES = Table(
    "times",
    (TimeWindow,),
    f"""WITH {_WINDOWS}, {ON_DEVICE}, {_SHARES}, measured AS (
        SELECT windows.* EXCLUDE (device_steps, lengths_ms),
            coalesce(device_ms, host_ms) AS measured_ms,
            coalesce(device_lengths_ms, lengths_ms, []) AS lengths_ms,
            if(is_timed, '{DEVICE}', '{HOST}') AS clock,
            coalesce(seen.shares, pooled.shares, [{_each("0")}]) AS shares
        FROM windows LEFT JOIN on_device USING (row, rank) LEFT JOIN seen USING (row, rank)
        LEFT JOIN pooled ON (pooled.attempt, pooled.rank) = (windows.attempt, windows.rank)
            AND pooled.likeness = {_likeness(OTHER)}
    ), divided AS (
        -- A GPU is idle for less than its host is away, and first of all for the host's data.
        -- A look's share is therefore of a `base`, which may be less than the host's time.
        SELECT *, shares[{DATA} + 1] AS data_share,
            greatest(list_sum(shares) - data_share, 0) AS rest_share,
            least(host_ms[{OTHER} + 1], measured_ms[{OTHER} + 1] / nullif(data_share, 0))
                AS data_base_ms,
            least(host_ms[{OTHER} + 1], (measured_ms[{OTHER} + 1] - data_base_ms * data_share)
                / nullif(rest_share, 0)) AS rest_base_ms,
            steps BETWEEN 1 AND {_PAUSED_STEPS} AS is_brief
        FROM measured
    ), parts AS MATERIALIZED (
        SELECT * EXCLUDE (shares),
            [greatest({_TOLD}, 0) FOR ms, index IN measured_ms] AS spent_ms
        FROM divided
    ), paused AS MATERIALIZED (
        -- The others wait for a rank that saves, evaluates or compiles alone, then or a step later.
        SELECT DISTINCT attempt, unnest(range(first_step, first_step + steps + 1)) AS step,
            true AS is_paused
        FROM parts
        WHERE is_brief AND {_BESIDE_MS} > {_PAUSE_MS}
    ), waiting AS (
        SELECT attempt, rank, sum(if(is_brief AND is_paused, steps, -steps)) < 0 AS are_few_waiting
        FROM parts LEFT JOIN paused USING (attempt, step) GROUP BY attempt, rank
    )
    SELECT attempt, rank, step, first_step, steps, steps AS step_count, end_us AS us, clock,
        coalesce(samples, 0) AS samples, coalesce(looks, 0) AS looks, sampled, lengths_ms,
        coalesce(waiting_looks, 0) AS waiting_looks, coalesce(longest_ms, 0) AS longest_ms,
        phases_ms, pipeline_ms, pipeline_steps, is_startup, pauses, pauses_ms,
        host_ms, measured_ms, data_base_ms, rest_base_ms, spent_ms,
        list_sum(spent_ms) AS total_ms,
        total_ms - ({_BESIDE_MS}) AS stepping_ms,
        -- The kernel also counts waits in evaluations, and some are read only in the next stretch.
        least(coalesce(cpu_wait_ms, 0) / greatest(total_ms, 1e-9), 1) * stepping_ms AS cpu_wait_ms,
        coalesce(workers_cpu_wait_ms, 0) AS workers_cpu_wait_ms,
        list_sort(lengths_ms)[(len(lengths_ms) + 1) // 2] AS median_step_ms,
        if(is_startup, {_each("spent_ms[{index}]", _STARTUP_PARTS, " + ")}, 0) AS startup_ms,
        {_each("if(is_startup, 0, spent_ms[{index}]) AS {name}_ms", _STARTUP_PARTS)},
        {_each("spent_ms[{index}] AS {name}_ms", (DATA, *BESIDE_A_STEP))},
        is_brief AND is_paused IS NOT NULL AND are_few_waiting AS waits_for_pause,
        -- Steady steps say how fast the job is.
        len(lengths_ms) > 0 AND NOT is_startup AND NOT waits_for_pause AS is_steady
    FROM parts LEFT JOIN paused USING (attempt, step) LEFT JOIN waiting USING (attempt, rank)
    ORDER BY attempt, rank, row""",
)


def lines_query(attempt: int, where: str) -> str:
    """Gives the `ms` that each `rank` spent at each `line` and `told` part, in some stretches."""
    return f"""
        WITH looks AS MATERIALIZED (
            SELECT rank, place, s.measured, s.told, s.line, {_likeness("s.measured")} AS likeness,
                sum(s.looks) OVER alike AS all_looks,
                s.ms * all_looks / nullif(sum(s.ms) OVER alike, 0) AS weight
            FROM (SELECT *, unnest(sampled) AS s FROM times WHERE attempt = {attempt})
            WHERE s.told BETWEEN 0 AND {len(PARTS) - 1}
            WINDOW alike AS (PARTITION BY place, s.measured)
        ), enough AS (
            SELECT DISTINCT place, measured FROM looks WHERE all_looks >= {_ENOUGH_LOOKS}
        ), shares AS (
            -- A stretch with enough looks is a pool of its own, with a negative number.
            SELECT rank, measured, pool, told, line,
                sum(weight) / sum(sum(weight)) OVER (PARTITION BY rank, measured, pool) AS share
            FROM (SELECT *, likeness AS pool FROM looks
                UNION ALL SELECT *, -1 - place FROM looks WHERE all_looks >= {_ENOUGH_LOOKS})
            WHERE weight > 0 GROUP BY rank, measured, pool, told, line
        ), bases AS (
            SELECT rank, measured,
                if(enough.place IS NULL, {_likeness("measured")}, -1 - place) AS pool,
                sum(if(measured = {OTHER}, data_base_ms, measured_ms[measured + 1])) AS for_data,
                sum(if(measured = {OTHER}, rest_base_ms, measured_ms[measured + 1])) AS for_rest
            FROM (SELECT *, unnest({list(IN_A_STEP)}) AS measured
                FROM times WHERE attempt = {attempt} AND {where})
            LEFT JOIN enough USING (place, measured) GROUP BY ALL
        )
        SELECT rank, told, line, sum(share * if(told = {DATA}, for_data, for_rest)) AS ms
        FROM shares JOIN bases USING (rank, measured, pool)
        WHERE line != '' GROUP BY rank, told, line HAVING ms > 0"""


def lines_ms(record: Record, attempt: int, places: list[int]) -> collections.Counter[Line]:
    """Adds up the time at each line in these rows of the table."""
    chosen = lines_query(attempt, f"place IN (SELECT unnest('{places}'::BIGINT[]))")
    query = f"SELECT told, line, sum(ms) FROM ({chosen}) GROUP BY ALL ORDER BY ALL"
    return collections.Counter({(part, line): ms for part, line, ms in record.select(TIMES, query)})
