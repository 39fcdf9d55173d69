"""Divides a rank's windows as its GPU's compute stream spent their timed steps.

This is a piece of the query in `times.py`. It makes `on_device` from `windows`. In its lists, 1 to
4 are other, compute, data and communication, and 5 to 7 are evaluation, checkpoint and compile.
"""

_STALL = 1.25  # steps that take this many times as long as the timed ones held a stall

ON_DEVICE = f"""
    timed AS MATERIALIZED (
        SELECT attempt, rank, TRY_CAST(one[1] AS BIGINT) AS timed_step,
            TRY_CAST(one[2] AS DOUBLE[]) AS ms, list_sum(ms) AS length_ms
        FROM (SELECT attempt, rank, unnest(device_steps) AS one FROM windows) WHERE len(ms) >= 6
    ), stepping AS MATERIALIZED (
        SELECT attempt, rank, row, first_step, steps, host_ms, list_sum(host_ms[:4]) AS host_step_ms
        FROM windows SEMI JOIN timed USING (attempt, rank) WHERE steps > 0 AND NOT is_startup
    ), inside AS (
        SELECT row, t.rank, [avg(ms[1]), avg(ms[2]), avg(ms[3]), avg(ms[4])] AS ms,
            if(count(*) = any_value(steps), list(round(length_ms, 3)), NULL) AS device_lengths_ms
        FROM timed t ASOF JOIN stepping w
            ON t.attempt = w.attempt AND t.rank = w.rank AND timed_step >= first_step
        WHERE timed_step < first_step + steps GROUP BY row, t.rank
    ), typical AS (
        -- A window with no timed step takes the one before or after, whichever is nearer in length.
        SELECT w.*, device_lengths_ms, coalesce(inside.ms, if(
            abs(b.length_ms - host_step_ms / steps) <= abs(a.length_ms - host_step_ms / steps)
                OR a.ms IS NULL, b.ms, a.ms)[:4]) AS step_ms
        FROM stepping w LEFT JOIN inside USING (row, rank)
        ASOF LEFT JOIN timed b
            ON b.attempt = w.attempt AND b.rank = w.rank AND b.timed_step < first_step
        ASOF LEFT JOIN timed a
            ON a.attempt = w.attempt AND a.rank = w.rank AND a.timed_step >= first_step
    ), balances AS (
        SELECT *, list_sum(step_ms) * steps AS busy_ms,
            if(device_lengths_ms IS NULL, least(busy_ms, host_step_ms), busy_ms) AS least_ms,
            sum(if(busy_ms > 0, least_ms - list_sum(host_ms), 0))
                OVER (PARTITION BY attempt, rank ORDER BY row) AS balance_ms
        FROM typical
    ), backlogs AS (
        -- The host is ahead by the work that it has enqueued and has yet to wait for. That cannot
        -- be negative, so it is the balance above the lowest that it has been.
        SELECT *, coalesce(last(balance_ms) OVER earlier, 0)
            - least(min(balance_ms) OVER earlier, 0) AS ahead_ms
        FROM balances WINDOW earlier AS (PARTITION BY attempt, rank ORDER BY row
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ), scaled AS (
        SELECT *, greatest(host_step_ms - ahead_ms, least_ms) AS true_ms,
            greatest(ahead_ms + least_ms - host_step_ms, 0) AS left_ms,
            if(true_ms > {_STALL} * busy_ms, true_ms - busy_ms, 0) AS stall_ms,
            steps * (true_ms - stall_ms) / busy_ms AS factor
        FROM backlogs
    ), stalls AS (
        -- The GPU is not known to have worked in a stall, so only the host can say what that was.
        SELECT *, least(greatest(host_ms[3] - step_ms[3] * steps, 0), stall_ms) AS for_data,
            least(greatest(host_ms[4] - step_ms[4] * steps, 0), stall_ms - for_data) AS for_peers
        FROM scaled
    ), on_device AS (
        SELECT row, rank, true AS is_timed,
            if(busy_ms > 0, device_lengths_ms, NULL) AS device_lengths_ms,
            if(busy_ms > 0, [
                step_ms[1] * factor + stall_ms - for_data - for_peers,
                step_ms[2] * factor,
                step_ms[3] * factor + for_data,
                step_ms[4] * factor + for_peers,
                -- An evaluation or a checkpoint begins with a wait for the steps before it.
                greatest(host_ms[5] - left_ms, 0),
                greatest(host_ms[6] - greatest(left_ms - host_ms[5], 0), 0),
                host_ms[7]
            ], NULL) AS device_ms
        FROM stalls
    )"""
