"""Fingerprints a pass's first batches as its workers made them, before the job adds any noise."""

import collections
import sys
from typing import Any

from distlog.events.passes import WorkerBatches
from distlog.integrations.torch import batches
from distlog.recording.recorder import active

_ROUNDS = 4  # workers take turns, and in one round each gives a batch
_MAX_BATCHES = 256


class FirstBatches:
    def __init__(self, iterator: Any, site: str | None) -> None:
        dataset = type(iterator._dataset)
        self._event = WorkerBatches(
            workers=int(iterator._num_workers),
            fingerprints=[],
            dataset=dataset.__name__,
            is_iterable=issubclass(dataset, sys.modules["torch.utils.data"].IterableDataset),
            site=site,
        )
        self._wanted = min(_ROUNDS * self._event.workers, _MAX_BATCHES)

    def add(self, batch: Any) -> bool:
        """Says whether it wants more."""
        prints = self._event.fingerprints
        if len(prints) < self._wanted:
            # The collators of transformers give a UserDict.
            is_wrapped = issubclass(type(batch), collections.UserDict)
            prints.append(batches.fingerprint_on_host(batch.data if is_wrapped else batch))
        return len(prints) < self._wanted

    def record(self, step: int | None) -> None:
        active().observe(self._event, step)
