"""Combines several ranks' summaries of one tensor."""

import math
from collections.abc import Sequence

import msgspec

from distlog.analysis.tensors.summaries import TensorSummary


class Pooled(msgspec.Struct, kw_only=True):
    """min, max, mean and std are over the finite values."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    zero_share: float
    nans: int
    infinities: int


def pool(parts: Sequence[TensorSummary]) -> Pooled:
    values = sum(math.prod(part.shape) for part in parts)
    whole = Pooled(
        zero_share=sum(part.zeros for part in parts) / max(values, 1),
        nans=sum(part.nans for part in parts),
        infinities=sum(part.infinities for part in parts),
    )
    known = [part for part in parts if part.mean is not None]
    counts = [math.prod(part.shape) - part.nans - part.infinities for part in known]
    if finite := sum(counts):
        weighted = [(part, amount / finite) for part, amount in zip(known, counts, strict=True)]
        whole.min, whole.max = min(p.min or 0 for p in known), max(p.max or 0 for p in known)
        whole.mean = mean = sum((part.mean or 0) * weight for part, weight in weighted)
        # hypot does not overflow where the squares would.
        whole.std = math.hypot(
            *(math.hypot(p.std or 0, (p.mean or 0) - mean) * math.sqrt(w) for p, w in weighted)
        )
    return whole
