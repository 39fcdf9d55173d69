"""Finds the ranks whose metrics stand out, and reads single ranks' curves."""

import collections
from collections.abc import Mapping, Sequence

from distlog.analysis.record import Record
from distlog.analysis.training.metrics import MEAN_OF_SPAN, METRICS, in_spans
from distlog.merge.database import literal

# A rank stands out if it lies this many median deviations from the median rank. That is about
# seven standard deviations, which noise does not reach among a million ranks.
_DEVIATIONS = 10
# The largest of many noisy values has a long tail, so a rank's must also be twice the usual one.
_PEAK_RATIO = 2
_LEAST_OFFSET = 1e-6  # of the metric's own size; less is float32's rounding

Key = tuple[str, int]  # a metric's name and attempt


def standing_out(
    record: Record, names: Sequence[str], spans: int, most: int
) -> dict[Key, list[int]]:
    """Returns the ranks that stopped being finite first, then those furthest from the mean.

    A rank may be far from it on average, or in one span of steps.
    """
    query = f"""
        WITH spanned AS NOT MATERIALIZED {in_spans(spans, _named(names))},
        centres AS (
            SELECT name, attempt, span, avg(value) FILTER (isfinite(value)) AS centre
            FROM spanned GROUP BY name, attempt, span),
        ranks AS (
            SELECT name, attempt, rank, min(first_step) FILTER (NOT isfinite(value)) AS spoilt_at,
                avg(value - centre) FILTER (isfinite(value - centre)) AS shift,
                max(greatest(max - centre, centre - min)) FILTER (isfinite(value - centre)) AS peak,
                avg(abs(centre)) * {_LEAST_OFFSET} AS rounding
            FROM spanned JOIN centres USING (name, attempt, span) GROUP BY name, attempt, rank),
        usual AS (
            SELECT name, attempt, min(spoilt_at) AS first_spoilt_at,
                count(spoilt_at) < count(*) OR max(spoilt_at) > min(spoilt_at) AS is_spoilt_in_turn,
                median(shift) AS usual_shift, mad(shift) AS shift_noise,
                median(peak) AS usual_peak, mad(peak) AS peak_noise
            FROM ranks GROUP BY name, attempt),
        scored AS (
            SELECT name, attempt, rank,
                coalesce(is_spoilt_in_turn AND spoilt_at = first_spoilt_at, false) AS is_first,
                greatest(
                    abs(shift - usual_shift) / (shift_noise + rounding + 1e-300),
                    if(peak > {_PEAK_RATIO} * usual_peak,
                        (peak - usual_peak) / (peak_noise + rounding + 1e-300), 0)
                ) AS deviations
            FROM ranks JOIN usual USING (name, attempt))
        SELECT name, attempt, list(rank ORDER BY is_first DESC, deviations DESC, rank)[:{most}]
        FROM scored WHERE is_first OR deviations > {_DEVIATIONS} GROUP BY name, attempt"""
    return {(name, attempt): ranks for name, attempt, ranks in record.select(METRICS, query)}


def of_ranks(
    record: Record, ranks: Mapping[str, Sequence[int]], spans: int
) -> dict[Key, dict[int, list[tuple[int, float]]]]:
    """Returns the last step and the mean of each span, for the ranks that are given by name."""
    wanted = (f"name = {literal(name)} AND rank IN {list(some)}" for name, some in ranks.items())
    query = f"""SELECT name, attempt, rank, max(step), {MEAN_OF_SPAN}
        FROM {in_spans(spans, _named(list(ranks)))} WHERE {" OR ".join(wanted)}
        GROUP BY name, attempt, rank, span ORDER BY rank, span"""
    found: dict[Key, dict[int, list[tuple[int, float]]]] = collections.defaultdict(dict)
    for name, attempt, rank, step, mean in record.select(METRICS, query):
        found[name, attempt].setdefault(rank, []).append((step, mean))
    return found


def _named(names: Sequence[str]) -> str:
    return f"name IN ({', '.join(map(literal, names))})"
