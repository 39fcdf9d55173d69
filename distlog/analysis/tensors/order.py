"""Puts all ranks' watched tensors in the order of computing, and finds the first with a NaN."""

import itertools
from collections.abc import Iterable

from distlog.analysis.record import Record
from distlog.analysis.tensors.summaries import TensorSummary, tensors


def by_label(of_a_step: Iterable[TensorSummary]) -> dict[str, list[TensorSummary]]:
    """Groups the summaries by label in running order, even if a module runs on some ranks only."""
    order: list[str] = []
    found: dict[str, list[TensorSummary]] = {}
    for _, rank_items in itertools.groupby(of_a_step, lambda item: item.rank):
        new: list[str] = []
        for item in rank_items:
            if item.label not in found:
                new.append(item.label)
            elif new and item.label not in new:
                place = order.index(item.label)
                order[place:place], new = new, []
            found.setdefault(item.label, []).append(item)
        order += new
    return {label: found[label] for label in order}


def first_nan(record: Record) -> list[TensorSummary]:
    """Returns the first tensor that held a NaN, once for each rank on which it did, or []."""
    rows = record.rows_of("torch.tensors")
    query = f"""SELECT DISTINCT attempt, step FROM {rows.source}
        WHERE kind = 'torch.tensors' AND step IS NOT NULL AND regexp_matches(data, '"nans":[1-9]')
        ORDER BY attempt, step"""
    for attempt, step in list(rows.fetch(query)):
        seen = (item for item in tensors(record, steps=(step, step)) if item.attempt == attempt)
        for parts in by_label(seen).values():
            if spoilt := [part for part in parts if part.nans]:
                return spoilt
    return []
