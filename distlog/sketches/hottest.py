"""Finds the hottest ids from a sample of the lookups."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_KEPT = 2048  # ids; colder ones are forgotten, which keeps the memory fixed


class Hottest:
    def __init__(self) -> None:
        self._ids: NDArray[np.int64] = np.empty(0, np.int64)
        self._lookups: NDArray[Any] = np.empty(0)

    def add(self, ids: NDArray[np.int64], weights: NDArray[np.float64]) -> None:
        """Each sampled lookup stands for as many as its weight."""
        merged, which = np.unique(np.concatenate([self._ids, ids]), return_inverse=True)
        lookups = np.bincount(which, np.concatenate([self._lookups, weights]))
        kept = np.argsort(-lookups, kind="stable")[:_KEPT]
        self._ids, self._lookups = merged[kept], lookups[kept]

    def top(self, count: int) -> list[tuple[int, int]]:
        pairs = zip(self._ids[:count].tolist(), self._lookups[:count].tolist(), strict=True)
        return [(id_, round(lookups)) for id_, lookups in pairs]
