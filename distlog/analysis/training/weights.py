"""Each rank's checksums, with the names of the weights that they are of."""

import collections
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.events.learning import CheckedWeights, Checksums


class WeightCheck(NamedTuple):
    step: int
    of: CheckedWeights
    sums: Checksums


Checks = dict[int, list[WeightCheck]]  # by rank, in order


def weight_checks(record: Record) -> dict[tuple[int, int], Checks]:
    """By attempt and model."""
    described = collections.defaultdict(list)
    for names in record.typed(CheckedWeights):
        for rank in names.ranks:
            described[names.attempt, names.data.model, rank].append(names)
    found: dict[tuple[int, int], Checks] = collections.defaultdict(dict)
    for event in record.typed(Checksums):
        key, step = (event.attempt, event.data.model), event.step or 0
        for rank in event.ranks:
            earlier = [names for names in described[(*key, rank)] if (names.step or 0) <= step]
            if earlier and len(earlier[-1].data.weights) == len(event.data.sums):
                check = WeightCheck(step, earlier[-1].data, event.data)
                found[key].setdefault(rank, []).append(check)
    for checks in found.values():
        for own in checks.values():
            own.sort(key=lambda check: (check.sums.updates, check.step))
    return dict(found)
