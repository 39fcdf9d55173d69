"""Counts distinct ids with a HyperLogLog, whose standard error is 1.1% at this size."""

import math

import numpy as np
from numpy.typing import NDArray

SLOT_BITS, HASH_BITS = 13, 31
SLOTS = 1 << SLOT_BITS
EMPTY = (1 << HASH_BITS) - 1  # stands in a slot that no hash has reached


def registers(least_hashes: NDArray[np.int32]) -> NDArray[np.uint8]:
    """From the least hash of each slot, to one more than its number of leading zeros."""
    bit_lengths = np.frexp(least_hashes)[1]
    return np.where(least_hashes == EMPTY, 0, HASH_BITS + 1 - bit_lengths).astype(np.uint8)


def estimate(ranks: NDArray[np.uint8]) -> float:
    """Ertl's estimator (arXiv:1702.01284), which has no bias at small counts."""
    empty = float(np.mean(ranks == 0))
    if empty == 1:
        return 0.0
    for_empty = empty + sum(empty ** (2**k) * 2 ** (k - 1) for k in range(1, 32))
    for_others = float(np.exp2(-ranks[ranks > 0].astype(float)).sum())
    return SLOTS**2 / (2 * math.log(2)) / (SLOTS * for_empty + for_others)
