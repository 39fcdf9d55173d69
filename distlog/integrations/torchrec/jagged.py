"""Reads keyed jagged tensors with device operations alone.

Their own `length_per_key()` and `offsets()` sync the device, and cache into the user's batch.
"""

import itertools
import sys
from typing import Any

from distlog.integrations.torch.readback import to_device
from distlog.integrations.torch.tensors import leaves, pieces


def is_keyed_jagged(value: Any) -> bool:
    return leaves.kind_of(value) == leaves.KEYED_JAGGED


def _bags_per_key(features: Any) -> list[int]:
    if features.variable_stride_per_key():
        per_rank = features._stride_per_key_per_rank  # on the host
        return [int(sum(ranks)) for ranks in getattr(per_rank, "tolist", lambda: per_rank)()]
    lengths, keys = features.lengths_or_none(), len(features.keys())
    bags = features.offsets_or_none().numel() - 1 if lengths is None else lengths.numel()
    return [bags // keys] * keys


def variable_bags(features: Any) -> dict[str, int]:
    """Returns each key's bags, and nothing for the usual batch, with one for each sample."""
    if not features.variable_stride_per_key():
        return {}
    return dict(zip(features.keys(), _bags_per_key(features), strict=True))


def samples(features: Any) -> int:
    """Returns the batch size, before any deduplication into a variable number of bags."""
    inverse = features.inverse_indices_or_none()
    return inverse[1].numel() // len(inverse[0]) if inverse else max(_bags_per_key(features))


def key_ends(features: Any) -> Any:
    """Returns where each key's ids end in `values()`."""
    bags, lengths = _bags_per_key(features), features.lengths_or_none()
    if lengths is not None and not features.variable_stride_per_key():
        # A sum in a wider dtype would first copy all the lengths. FBGEMM's have 32 or 64 bits.
        torch = sys.modules["torch"]
        dtype = torch.promote_types(lengths.dtype, torch.int32)
        return lengths.reshape(len(bags), bags[0]).sum(1, dtype=dtype).cumsum(0)
    last_bags = to_device(list(itertools.accumulate(bags)), features.values())
    if (offsets := features.offsets_or_none()) is not None:
        return offsets[last_bags].long()
    ends = last_bags.new_zeros(len(bags))
    for start, piece in pieces.with_starts(lengths):
        ends += pieces.running_totals(piece, last_bags - start)[1]
    return ends


def counts(keys: list[str], ends: list[int]) -> dict[str, int]:
    spans = itertools.pairwise([0, *ends])
    return {key: end - start for key, (start, end) in zip(keys, spans, strict=True)}
