"""How far the ranks' steps got, and what their phases mean."""

from collections.abc import Iterable

from distlog.analysis.record import Record
from distlog.analysis.timing.times import TIMES
from distlog.events.job import Steps
from distlog.events.timing import TimeWindow

_MEANINGS = {
    "between": "the time from the end of one step to the start of the next, such as loading data",
    "running": "a step that is not divided further, such as a pipeline's progress()",
}


def phases_text(names: Iterable[str]) -> str:
    return " ".join(f'"{name}" is {_MEANINGS[name]}.' for name in names if name in _MEANINGS)


def last_step(record: Record, attempt: int) -> int | None:
    """Returns the last step whose time any rank recorded."""
    return record.derived(_last_steps).get(attempt)


def first_step(record: Record, attempt: int) -> int:
    """Returns where an attempt's count began, which after a resume is not at 0."""
    query = f"""SELECT min(step), min(first_step) FILTER (NOT is_startup) FROM times
        WHERE attempt = {attempt} AND steps > 0"""
    first, second = next(record.select(TIMES, query), (None, None))
    # The count jumps after a step that only set up the optimizer for a load.
    return int(second if second and second > (first or 0) + 1 else first or 0)


def _last_steps(record: Record) -> dict[int, int | None]:
    rows = record.rows_of(TimeWindow.kind, Steps.kind)
    query = f"""SELECT attempt, max(step) FROM {rows.source}
        WHERE kind IN {TimeWindow.kind, Steps.kind} GROUP BY attempt"""
    return dict(rows.fetch(query))
