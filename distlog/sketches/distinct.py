"""Counts distinct ids with a HyperLogLog, whose standard error is 1.1% at this size."""

import math

import numpy as np
from numpy.typing import NDArray

SLOT_BITS, HASH_BITS = 13, 31
SLOTS = 1 << SLOT_BITS
# A slot holds the exponent that its least hash has as a float32, which fits in a byte.
MANTISSA_BITS, _EXPONENT_OF_A_HALF = 23, 126
EMPTY = 255  # stands in a slot that no hash has reached


def registers(exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns one more than the number of leading zeros of each slot's least hash."""
    bit_lengths = np.clip(exponents.astype(np.int16) - _EXPONENT_OF_A_HALF, 0, HASH_BITS)
    return np.where(exponents == EMPTY, 0, HASH_BITS + 1 - bit_lengths).astype(np.uint8)


def estimate(ranks: NDArray[np.uint8]) -> float:
    """Applies Ertl's estimator (arXiv:1702.01284), which has no bias at small counts."""
    empty = float(np.mean(ranks == 0))
    if empty == 1:
        return 0.0
    for_empty = empty + sum(empty ** (2**k) * 2 ** (k - 1) for k in range(1, 32))
    for_others = float(np.exp2(-ranks[ranks > 0].astype(float)).sum())
    return SLOTS**2 / (2 * math.log(2)) / (SLOTS * for_empty + for_others)
