"""Works out whom the ranks waited for in each timed step, and why.

A rank's work is its step less its waits for collectives, and a step lasts as long as the most work
that any rank has. So one cause after another is taken out of every rank's work, or evened out over
the ranks. What a cause cost in a step is how much the most work falls by that.
"""

import statistics
from typing import NamedTuple

from distlog.analysis.hardware import figures
from distlog.analysis.hardware.throttled import is_throttled
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches
from distlog.analysis.timing.waits import WAITS
from distlog.events.timing import DEVICE, HOST

PAUSES, CPU_WAIT, DATA_WAIT = "pauses", "cpu_wait", "data"
INPUTS, THROTTLED, SLOW_RANK, STAGE = "longer_inputs", "throttled_gpu", "slow_rank", "heavier_stage"
UNKNOWN = "unknown"
# In the order in which they are taken out: what was measured, and then what is inferred.
CAUSES = (PAUSES, CPU_WAIT, DATA_WAIT, INPUTS, THROTTLED, SLOW_RANK, STAGE, UNKNOWN)

_EARLY_STEPS = 32  # all of these are timed, and only a sample of the later ones
_LEAST_LATER_STEPS = 8  # fewer cannot stand for the rest of the run
_MOST_STEPS, _MOST_ROWS = 2000, 500_000  # a sample of this size says as much as all of them
_LEAST_RANKS_SHARE = 0.9  # a step counts if so many of the ranks timed it
_LEAST_PAIRS = 24  # of a step and a rank, for a correlation to be no chance
_SIZE_CORRELATION = 0.6
_STEEPEST_GROWTH = 2.5  # attention's work grows with the square of a length, and nothing faster
# Packed sequences have one shape. But only its batch makes a rank slower in both passes alike, and
# for one step alone. The first figure is that of the study in docs/performance.md.
_PASSES_CORRELATION, _MOST_PERSISTENCE = 0.9, 0.5
_MOST_CPU_SPREAD = 0.25  # of the spread of the work; waits for a CPU slow both passes too
_SLOW_RANK_EXCESS = 0.1  # over its usual peer; healthy GPUs differ by less


class EvenedStep(NamedTuple):
    step: int
    weight: float  # how many of the job's steps it stands for
    step_ms: float
    longest_wait_ms: float
    cpu_wait_ms: float  # the mean of the ranks
    most_work_ms: list[float]  # before each of CAUSES is taken out, and after the last
    waited_for: list[int]  # the rank that has that work, for each of CAUSES
    # These two are the same for all steps, and None unless they show that inputs are the cause.
    size_correlation: float | None
    passes_correlation: float | None

    def lost_ms(self, cause: str) -> float:
        at = CAUSES.index(cause)
        return max(self.most_work_ms[at] - self.most_work_ms[at + 1], 0)


def stages(record: Record, attempt: int) -> dict[int, int]:
    """Returns the first pipeline stage of each rank that has one."""
    views = record.derived(axes.by_attempt)[attempt].views
    return {rank: min(view.stages) for rank, view in views.items() if view.stages}


def evened_steps(record: Record, attempt: int, steps: int) -> list[EvenedStep]:
    """`steps` is the number that the attempt made."""
    levels = [f"before_{cause}" for cause in CAUSES]
    # Of equal ranks the lowest is taken, or else two readings of one run could differ.
    busiest = [f"arg_max(rank, {level} - rank / 1e9)" for level in levels]
    query = f"""WITH {_timed(record, attempt, steps)}, {_MEASURED}, {_INPUTS},
            {_ranks_and_stages(_throttled_ranks(record, attempt))}
        SELECT step, any_value(weight), avg(step_ms), max(waited_ms), avg(cpu_wait_ms),
            [{", ".join(f"max({level})" for level in levels)}, avg({levels[-1]})],
            [{", ".join(busiest)}],
            max(size_correlation), max(passes_correlation)
        FROM evened GROUP BY step ORDER BY step"""
    return [EvenedStep(*row) for row in record.select(WAITS, query)]


def _throttled_ranks(record: Record, attempt: int) -> list[int]:
    gpus = [gpu for gpu in figures.of_attempt(record, attempt) if gpu.clock_mhz]
    usual_mhz = statistics.median_high([gpu.clock_mhz or 0 for gpu in gpus] or [0])
    return [gpu.rank for gpu in gpus if is_throttled(gpu, usual_mhz)]


def _timed(record: Record, attempt: int, steps: int) -> str:
    by_rank = stages(record, attempt)
    return f"""
        known AS NOT MATERIALIZED (
            FROM waits WHERE attempt = {attempt} AND data_ms IS NOT NULL AND clock = (
                SELECT if(bool_or(clock = '{DEVICE}'), '{DEVICE}', '{HOST}')
                FROM waits WHERE attempt = {attempt})
        ), shared AS (
            SELECT step, step < min(step) OVER () + {_EARLY_STEPS} AS is_early,
                max(count(*)) OVER () AS ranks
            FROM known WHERE step NOT IN (
                SELECT unnest('{stretches.paused_steps(record, attempt)}'::BIGINT[]))
            GROUP BY step
            QUALIFY count(*) >= {_LEAST_RANKS_SHARE} * (SELECT count(DISTINCT rank) FROM known)
        ), chosen AS (
            FROM shared QUALIFY row_number() OVER (PARTITION BY is_early ORDER BY hash(step))
                <= least({_MOST_STEPS}, greatest({_MOST_ROWS} // ranks, {_EARLY_STEPS}))
        ), weights AS (
            SELECT step, count_if(NOT is_early) OVER () AS later, if(
                is_early OR later < {_LEAST_LATER_STEPS}, 1,
                greatest(({steps} - {_EARLY_STEPS}) / later, 1)) AS weight
            FROM chosen
        ), timed AS (
            SELECT known.*, weight, coalesce(stage, 0) AS stage,
                greatest(step_ms - waited_ms, 0) AS before_{PAUSES}
            FROM known JOIN weights USING (step) LEFT JOIN (
                SELECT unnest('{list(by_rank)}'::INTEGER[]) AS rank,
                    unnest('{list(by_rank.values())}'::INTEGER[]) AS stage
            ) USING (rank)
        )"""


_MEASURED = f"""
    measured AS MATERIALIZED (
        -- A GPU works on while its host is held up, so a rank keeps at least its least work.
        SELECT *, if(clock = '{DEVICE}', least_work_ms, 0) AS floor_ms,
            greatest(before_{PAUSES} - paused_ms, floor_ms) AS before_{CPU_WAIT},
            greatest(before_{CPU_WAIT} - cpu_wait_ms, floor_ms) AS before_{DATA_WAIT},
            -- Some of the time for data was a pause, or a wait for a CPU.
            before_{DATA_WAIT} * greatest(1 - greatest(data_ms - paused_ms, 0)
                / greatest(before_{CPU_WAIT}, 1e-6), 0) AS before_{INPUTS}
        FROM timed JOIN (
            SELECT rank, min(before_{PAUSES}) AS least_work_ms FROM timed GROUP BY rank
        ) USING (rank)
    )"""

# An `excess` is over the stage's mean in that step, and a `swing` is over the rank's mean excess.
_INPUTS = f"""
    excesses AS MATERIALIZED (
        SELECT measured.*, before_{INPUTS} - mean_work AS excess,
            input_values - mean_size AS size_excess, forward_ms - mean_forward AS forward_excess,
            backward_ms - mean_backward AS backward_excess
        FROM measured JOIN (
            SELECT step, stage, avg(before_{INPUTS}) AS mean_work, avg(input_values) AS mean_size,
                avg(forward_ms) AS mean_forward, avg(backward_ms) AS mean_backward
            FROM measured GROUP BY step, stage
        ) USING (step, stage)
    ), swings AS MATERIALIZED (
        SELECT excesses.*, excess - mean_excess AS swing,
            forward_excess - mean_forward AS forward_swing,
            backward_excess - mean_backward AS backward_swing
        FROM excesses JOIN (
            SELECT rank, avg(excess) AS mean_excess, avg(forward_excess) AS mean_forward,
                avg(backward_excess) AS mean_backward
            FROM excesses GROUP BY rank
        ) USING (rank)
    ), persistence AS (
        SELECT now.stage, corr(now.swing, last.swing) AS persistence
        FROM swings now JOIN (
            SELECT step, lag(step) OVER (ORDER BY step) AS last_step FROM weights
        ) USING (step) JOIN swings last ON (last.rank, last.step) = (now.rank, last_step)
        GROUP BY now.stage
    ), fits AS (
        -- A correlation with a constant is NaN, which SQL takes to be above any number.
        SELECT stage, regr_slope(excess, size_excess) AS slope,
            if(corr(excess, size_excess) BETWEEN {_SIZE_CORRELATION} AND 2
                AND slope * avg(input_values) <= {_STEEPEST_GROWTH} * avg(before_{INPUTS}),
                corr(excess, size_excess), NULL) AS size_correlation,
            if(corr(forward_swing, backward_swing) BETWEEN {_PASSES_CORRELATION} AND 2
                AND any_value(persistence) <= {_MOST_PERSISTENCE}
                AND stddev_pop(before_{CPU_WAIT} - before_{DATA_WAIT})
                    <= {_MOST_CPU_SPREAD} * stddev_pop(swing),
                corr(forward_swing, backward_swing), NULL) AS passes_correlation
        FROM swings LEFT JOIN persistence USING (stage)
        GROUP BY stage HAVING count(*) >= {_LEAST_PAIRS}
    ), same_inputs AS MATERIALIZED (
        SELECT *, before_{INPUTS} - CASE
                WHEN size_correlation IS NOT NULL THEN slope * size_excess
                WHEN passes_correlation IS NOT NULL THEN swing ELSE 0
            END AS before_{THROTTLED}
        FROM swings LEFT JOIN fits USING (stage)
    )"""


def _ranks_and_stages(throttled: list[int]) -> str:
    """A slow rank is brought down to its usual peer. The stages share their work out evenly."""
    return f"""
        rank_means AS (
            SELECT rank, stage, avg(before_{THROTTLED}) AS mean_ms,
                rank IN (SELECT unnest('{throttled}'::INTEGER[])) AS is_throttled
            FROM same_inputs GROUP BY rank, stage
        ), rank_excesses AS MATERIALIZED (
            -- A throttled rank that has its stage to itself has only the other stages for peers.
            SELECT *, if(is_throttled AND count(*) OVER peers = 1,
                    quantile_disc(mean_ms, 0.5) OVER (), quantile_disc(mean_ms, 0.5) OVER peers
                ) AS usual_ms,
                if(mean_ms > usual_ms * (1 + {_SLOW_RANK_EXCESS}), mean_ms - usual_ms, 0) AS slow_ms
            FROM rank_means WINDOW peers AS (PARTITION BY stage)
        ), offsets AS (
            SELECT rank, slow_ms, if(is_throttled, slow_ms, 0) AS throttled_ms,
                avg(mean_ms - slow_ms) OVER (PARTITION BY stage) - avg(mean_ms - slow_ms) OVER ()
                    AS stage_ms
            FROM rank_excesses
        ), evened AS (
            SELECT *, before_{THROTTLED} - throttled_ms AS before_{SLOW_RANK},
                before_{THROTTLED} - slow_ms AS before_{STAGE},
                before_{STAGE} - stage_ms AS before_{UNKNOWN}
            FROM same_inputs JOIN offsets USING (rank)
        )"""
