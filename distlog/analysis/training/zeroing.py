"""Finds the optimizers whose gradients are carried over from one update to the next."""

import collections
from typing import NamedTuple

from distlog.analysis.record import Record
from distlog.events.zeroing import Zeroing

_LEAST_UPDATES = 5  # fewer may be a warm-up, whose updates are thrown away


class KeptGradients(NamedTuple):
    optimizer: str
    ranks: list[int]  # none unless other ranks were seen to zero theirs
    updates: int  # the sampled ones that used the gradient of the update before
    first_step: int
    last_step: int
    zeroed_by_step: int | None  # None if no zeroing was ever seen


def kept_gradients(record: Record, attempt: int) -> list[KeptGradients]:
    by_optimizer = collections.defaultdict(list)
    for event in record.typed(Zeroing, attempt):
        by_optimizer[event.data.number, event.data.optimizer].append(event)
    found = []
    for (_, name), events in sorted(by_optimizer.items()):
        kept = [event for event in events if event.data.is_kept]
        counts = collections.Counter(rank for event in kept for rank in event.ranks)
        if ranks := {rank for rank, count in counts.items() if count >= _LEAST_UPDATES}:
            steps = [event.step or 0 for event in kept]
            zeroed = [e.step or 0 for e in events if not e.data.is_kept and ranks & set(e.ranks)]
            span = min(steps), max(steps), min(zeroed, default=None)
            zeroing = {rank for e in events if not e.data.is_kept for rank in e.ranks}
            at_fault = sorted(ranks) if zeroing - ranks else []
            found.append(KeptGradients(name, at_fault, max(counts.values()), *span))
    return found
