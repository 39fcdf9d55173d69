"""The table of the passes over loaders, and the evaluations that some ranks left first."""

from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.events.passes import EVALUATION, EXHAUSTED, TRAINING, LoaderPass
from distlog.merge.tables import Table

# A pass has one row: that of its end, or else that of its first batch, which has no `ending`.
PASSES = Table(
    "passes",
    (LoaderPass,),
    """SELECT attempt, rank, coalesce(step, 0) AS step, e.serial, e.loop, e.number, e.dataset,
        e.site, e.length, e.ending, e.use, coalesce(e.workers, 0) AS workers,
        coalesce(e.is_persistent, false) AS is_persistent,
        coalesce(e.is_reused, false) AS is_reused, coalesce(e.no_grad, false) AS no_grad,
        coalesce(e.start_ms, 0) AS start_ms, coalesce(e.first_batch_ms, 0) AS first_batch_ms,
        coalesce(e.loop_start_ms, 0) AS loop_start_ms,
        coalesce(e.trained_before, 0) AS trained_before,
        coalesce(e.batches, 0) AS batches, coalesce(e.steps, 0) AS steps
    FROM (SELECT attempt, unnest(ranks) AS rank, step, from_json(data, '{"serial": "BIGINT",
        "loop": "BIGINT", "number": "BIGINT", "dataset": "BIGINT", "site": "VARCHAR",
        "length": "BIGINT", "workers": "INTEGER", "is_persistent": "BOOLEAN",
        "is_reused": "BOOLEAN", "start_ms": "DOUBLE", "first_batch_ms": "DOUBLE",
        "loop_start_ms": "DOUBLE", "trained_before": "BIGINT", "ending": "VARCHAR",
        "batches": "BIGINT", "steps": "BIGINT", "use": "VARCHAR", "no_grad": "BOOLEAN"}') AS e
        FROM events)
    QUALIFY row_number() OVER (
        PARTITION BY attempt, rank, e.serial, e.loop ORDER BY e.ending NULLS LAST) = 1
    ORDER BY attempt, rank, e.serial""",
)


class ShortEvaluation(NamedTuple):
    """Some ranks finished an evaluation, and the others never did."""

    ranks: list[int]
    batches: int  # the most that any of them had
    others: list[int]
    others_length: int | None  # of their pass, where that is known
    others_fetched: int | None  # the batches that they had got, unless they were killed first
    step: int  # the next one that the job was to make
    site: str | None


class LoopPass(NamedTuple):
    """The same pass of the same loop, over the ranks that made it."""

    attempt: int
    step: int  # the first that could use one of its batches
    site: str | None
    number: int
    use: str | None
    ranks: int
    fewest_batches: int | None  # this and the next two are of the ranks that ended it
    most_batches: int | None
    steps: int | None
    ending: str | None  # None if some rank never ended it
    waited_ms: float  # for its first batch, on the rank that waited longest


def latest_passes(record: Record, most: int) -> list[LoopPass]:
    """Returns the latest first."""
    query = f"""SELECT attempt, min(step), min(site), number, max(use), count(DISTINCT rank),
            min(batches) FILTER (has_ended), max(batches) FILTER (has_ended),
            max(steps) FILTER (has_ended), if(bool_and(has_ended), max(ending), NULL),
            max(start_ms + first_batch_ms)
        FROM (SELECT *, ending IS NOT NULL AS has_ended FROM passes)
        GROUP BY attempt, loop, number
        ORDER BY attempt DESC, min(step) DESC, min(serial) DESC LIMIT {most}"""
    return [LoopPass(*row) for row in record.select(PASSES, query)]


def short_evaluation(record: Record, attempt: int) -> ShortEvaluation | None:
    """Ranks may rightly evaluate unequal shares. It matters only where the job failed there."""
    query = f"""WITH of_attempt AS (FROM passes WHERE attempt = {attempt}),
        unfinished AS (
            SELECT loop, number, step, list(rank ORDER BY rank) AS others, min(length) AS length,
                min(batches) FILTER (ending IS NOT NULL) AS fetched
            FROM (FROM of_attempt QUALIFY serial = max(serial) OVER (PARTITION BY rank))
            WHERE ending IS DISTINCT FROM '{EXHAUSTED}' AND use IS DISTINCT FROM '{TRAINING}'
            GROUP BY loop, number, step)
        SELECT list(rank ORDER BY rank), max(batches), others, unfinished.length, fetched,
            step, any_value(site)
        FROM of_attempt JOIN unfinished USING (loop, number, step)
        WHERE ending = '{EXHAUSTED}' AND (use = '{EVALUATION}' OR use IS NULL AND no_grad)
            AND batches < coalesce(unfinished.length, batches + 1)
            AND batches < coalesce(fetched, batches + 1)
        GROUP BY loop, number, step, others, unfinished.length, fetched
        ORDER BY step DESC LIMIT 1"""
    return next((ShortEvaluation(*row) for row in record.select(PASSES, query)), None)
