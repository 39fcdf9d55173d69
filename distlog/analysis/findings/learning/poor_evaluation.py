"""not_learning, as a note: the training loss falls, and an evaluation does not gain from it."""

import re
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, Finding
from distlog.analysis.record import Record
from distlog.analysis.training.metrics import METRICS, Metric, all_metrics, losses
from distlog.analysis.wording import listing
from distlog.events.metrics import AUTOMATIC
from distlog.merge.database import literal

_MOST_POINTS = 50
_LAST_POINTS = 3  # evaluations in a row, since one may be unlucky
_FALL = 0.2  # the share by which the training loss must have fallen meanwhile
_WORSE = 0.1  # the share of its best value by which a metric must have become worse
_NEAR_CHANCE = 0.02


class _Meaning(NamedTuple):
    is_higher_better: bool
    chance: float | None = None  # an accuracy's depends on the classes, which are not recorded


class _Point(NamedTuple):
    us: float  # a logger may count epochs, so series are compared by time
    step: int
    value: float


# Only these whole names are understood. Any other metric is left alone.
_EVALUATION = re.compile(r"(?:eval|val|valid|validation|test)[/_.](?:binary|multiclass)?(\w+)")
_MEANINGS = {
    **dict.fromkeys(("auc", "auroc", "roc_auc"), _Meaning(True, 0.5)),
    **dict.fromkeys(("acc", "accuracy"), _Meaning(True)),
    **dict.fromkeys(("loss", "perplexity", "ppl"), _Meaning(False)),
}


def _evaluations(record: Record) -> list[tuple[Metric, _Meaning]]:
    attempt, found = record.manifest.attempts[-1].number, []
    for metric in record.derived(all_metrics):
        match = _EVALUATION.fullmatch(metric.name.lower())
        is_own = metric.attempt == attempt and metric.source not in AUTOMATIC
        if is_own and match and match[1] in _MEANINGS and metric.values >= _LAST_POINTS:
            found.append((metric, _MEANINGS[match[1]]))
    return found


def find(record: Record) -> Iterator[Finding]:
    attempts = record.manifest.attempts
    of_attempt = losses(record, attempts[-1].number)
    if len(of_attempt) != 1 or not record.derived(_evaluations):
        return
    training = _points(record, of_attempt[0])
    for metric, meaning in record.derived(_evaluations):
        points = _points(record, metric)
        if len(points) < _LAST_POINTS:
            continue
        finding = _at_chance(metric.name, meaning, points, training)
        if finding := finding or _worse(metric.name, meaning, points, training):
            yield finding.of_attempt(metric.attempt, len(attempts))


def _points(record: Record, metric: Metric) -> list[_Point]:
    query = f"""
        SELECT max(us), max(step), avg(value) FROM (
            SELECT step, max(us) AS us, avg(value) AS value,
                ntile({_MOST_POINTS}) OVER (ORDER BY step) AS part
            FROM metrics WHERE name = {literal(metric.name)} AND attempt = {metric.attempt}
                AND abs(value) < 1e100 GROUP BY step
        ) GROUP BY part ORDER BY part"""
    return [_Point(*row) for row in record.select(METRICS, query)]


def _fall(training: list[_Point], since_us: float, until_us: float) -> str | None:
    """Describes how the training loss fell in that time, if it clearly did."""
    values = [point.value for point in training if since_us <= point.us <= until_us]
    if len(values) < 2 * _LAST_POINTS:
        return None
    before, after = map(statistics.median, (values[:_LAST_POINTS], values[-_LAST_POINTS:]))
    has_fallen = 0 <= after < (1 - _FALL) * before
    return f"the training loss fell from {before:.3g} to {after:.3g}" if has_fallen else None


def _at_chance(
    name: str, meaning: _Meaning, points: list[_Point], training: list[_Point]
) -> Finding | None:
    chance = meaning.chance
    if chance is None or any(abs(point.value - chance) > _NEAR_CHANCE for point in points):
        return None
    if not (fall := _fall(training, 0, points[-1].us)):
        return None
    return Finding(
        code="not_learning",
        severity=NOTE,
        summary=f"{fall}, but {name} stayed at chance, {chance}.",
        advice="Check that the evaluation uses the trained weights, and that its labels and"
        " features are prepared as in training.",
    )


def _worse(
    name: str, meaning: _Meaning, points: list[_Point], training: list[_Point]
) -> Finding | None:
    sign = -1 if meaning.is_higher_better else 1
    badness = [sign * point.value for point in points]
    best = badness.index(min(badness))
    bends = [abs(a - 2 * b + c) for a, b, c in zip(badness, badness[1:], badness[2:], strict=False)]
    margin = max(_WORSE * abs(badness[best]), 2 * statistics.median(bends))  # or its own noise
    if min(badness[-_LAST_POINTS:]) - badness[best] <= margin:
        return None
    if not (fall := _fall(training, points[best].us, points[-1].us)):
        return None
    return Finding(
        code="not_learning",
        severity=NOTE,
        summary=f"{fall}, but {name} got worse, from {points[best].value:.3g} to"
        f" {points[-1].value:.3g}.",
        evidence=[f"{name} was best at its step {points[best].step}."],
        advice="The model may be overfitting. Keep the checkpoint of that step, or use more data.",
    )


def _known_metric(record: Record) -> facts.Lack | None:
    reason = "no evaluation metric of a known kind was recorded"
    return facts.applies(record, record.derived(_evaluations), reason) or facts.loss(record)


def _compared(record: Record) -> str:
    names = listing(metric.name for metric, _ in record.derived(_evaluations))
    return f"{names} did not get worse or stay at chance while the training loss fell"


CHECK = Check(Stage.MODEL_QUALITY, find, {"not_learning": Scope((_known_metric,), _compared)})
