"""The phases of each rank's mean step."""

from distlog.analysis.record import Record
from distlog.analysis.timing.times import TIMES

Phases = dict[str, float]  # ms, by name


def by_rank(record: Record, attempt: int) -> dict[int, Phases]:
    """Returns a pipeline's own phases, or else forward, backward and the like."""
    pipelined = of_pipeline(record, attempt)
    # A rank with no steady stretch is judged by all that it has.
    plain = f"""SELECT rank, place, steps, phases_ms FROM times WHERE attempt = {attempt}
            AND rank NOT IN (SELECT unnest('{list(pipelined)}'::INTEGER[]))
        QUALIFY is_steady = bool_or(is_steady) OVER (PARTITION BY rank)"""
    return _means(record, plain) | pipelined


def of_pipeline(record: Record, attempt: int) -> dict[int, Phases]:
    """Returns the phases that TorchRec names, without the first step if there are others."""
    sampled = f"""SELECT rank, place, pipeline_steps AS steps, pipeline_ms AS phases_ms FROM times
        WHERE attempt = {attempt} AND pipeline_steps > 0 AND pipeline_ms != '{{}}'
        QUALIFY is_startup = bool_and(is_startup) OVER (PARTITION BY rank)"""
    return _means(record, sampled)


def _means(record: Record, chosen: str) -> dict[int, Phases]:
    query = f"""
        WITH chosen AS ({chosen})
        SELECT rank, phase, sum(ms) / any_value(steps) FROM (
            -- A cast to MAP takes three times as long.
            SELECT rank, place, unnest(json_keys(phases_ms)) AS phase,
                unnest(phases_ms ->> '$.*')::DOUBLE AS ms
            FROM chosen
        ) JOIN (SELECT rank, sum(steps) AS steps FROM chosen GROUP BY rank) USING (rank)
        WHERE steps > 0 GROUP BY rank, phase ORDER BY rank, min(place), phase"""
    found: dict[int, Phases] = {}
    for rank, name, ms in record.select(TIMES, query):
        found.setdefault(rank, {})[name] = ms
    return found
