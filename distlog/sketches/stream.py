"""Holds all that the host keeps about the ids that reach one shard."""

import numpy as np
from numpy.typing import NDArray

from distlog.sketches.hottest import Hottest
from distlog.sketches.reuse import Ints, Reuse

# 2**64 over the golden ratio, as an int64. Multiples of it spread any range of ids evenly.
GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_BATCH = 8192  # NumPy's calls cost more than a few ids do, so they wait for one another


class Stream:
    def __init__(self, id_range: int | None, blocks: int, first_level: int) -> None:
        self.lookups = 0
        self.hottest, self.reuse = Hottest(), Reuse(first_level)
        self.row_blocks = np.zeros(blocks if id_range else 0)
        self._id_range = id_range
        self._by_hash: list[Ints] = []
        self._by_place: list[tuple[Ints, NDArray[np.float64]]] = []
        self._waiting = 0

    def add(
        self, lookups: int, by_hash: Ints, by_place: Ints, weights: NDArray[np.float64]
    ) -> None:
        """`by_hash` has every lookup of the sampled ids, and `by_place` some of all lookups."""
        self.lookups += lookups
        self._by_hash.append(by_hash.copy())  # a view would keep all tables' ids
        self._by_place.append((by_place, weights))
        self._waiting += len(by_hash) + len(by_place) + 16  # an array has a size of its own
        if self._waiting >= _BATCH:
            self.settle()

    def settle(self) -> None:
        if not self._waiting:
            return
        sampled = np.concatenate(self._by_hash)
        ids = np.concatenate([some for some, _ in self._by_place])
        weights = np.concatenate([some for _, some in self._by_place])
        self._by_hash, self._by_place, self._waiting = [], [], 0
        self.reuse.add(sampled * GOLDEN)
        self.hottest.add(ids, weights)
        if self._id_range:
            span = (0, self._id_range)
            self.row_blocks += np.histogram(ids, len(self.row_blocks), span, weights=weights)[0]
