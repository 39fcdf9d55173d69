"""Reads keyed jagged tensors with device operations alone.

Their own `length_per_key()` and `offsets()` sync the device, and cache into the user's batch.
"""

import itertools
from typing import Any

from distlog.integrations.torch.readback import to_device
from distlog.integrations.torch.tensors import leaves


def is_keyed_jagged(value: Any) -> bool:
    return leaves.kind_of(value) == leaves.KEYED_JAGGED


def _bags_per_key(features: Any) -> list[int]:
    if features.variable_stride_per_key():
        per_rank = features._stride_per_key_per_rank  # on the host
        return [int(sum(ranks)) for ranks in getattr(per_rank, "tolist", lambda: per_rank)()]
    lengths, keys = features.lengths_or_none(), len(features.keys())
    bags = features.offsets_or_none().numel() - 1 if lengths is None else lengths.numel()
    return [bags // keys] * keys


def samples(features: Any) -> int:
    """The batch size, before any deduplication into bags of variable number."""
    inverse = features.inverse_indices_or_none()
    return inverse[1].numel() // len(inverse[0]) if inverse else max(_bags_per_key(features))


def key_ends(features: Any) -> Any:
    """Where each key's ids end in `values()`."""
    bags, lengths = _bags_per_key(features), features.lengths_or_none()
    if lengths is not None and not features.variable_stride_per_key():
        return lengths.reshape(len(bags), bags[0]).sum(1).cumsum(0)
    offsets = features.offsets_or_none()
    if offsets is None:
        offsets = lengths.new_zeros(lengths.numel() + 1).long()
        offsets[1:] = lengths.cumsum(0)
    return offsets[to_device(list(itertools.accumulate(bags)), offsets)].long()


def counts(keys: list[str], ends: list[int]) -> dict[str, int]:
    spans = itertools.pairwise([0, *ends])
    return {key: end - start for key, (start, end) in zip(keys, spans, strict=True)}
