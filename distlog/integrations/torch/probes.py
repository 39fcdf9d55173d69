"""Follows the first few values of one weight and its gradient, which launches no kernel."""

import weakref
from typing import Any

from distlog.integrations.torch import holdings, readback

_VALUES = 64


class WeightProbe:
    """Knows a weight by its place in an optimizer.

    A weak reference to the weight itself would make `torch.utils.swap_tensors` refuse it.
    """

    def __init__(self, optimizer: Any, group: int, place: int) -> None:
        self.optimizer, self._group, self._place = weakref.ref(optimizer), group, place

    def weight(self) -> Any:
        groups = getattr(self.optimizer(), "param_groups", [])
        weights = groups[self._group]["params"] if self._group < len(groups) else []
        return weights[self._place] if self._place < len(weights) else None

    def gradient(self) -> Any:
        weight = self.weight()
        return weight.grad if weight is not None and weight.is_leaf else None


def pick(optimizer: Any, least_values: int = 1) -> WeightProbe | None:
    """Picks the last weight with a gradient, since the first is often a sparsely used table."""
    for number, group in reversed(list(enumerate(optimizer.param_groups))):
        for place in reversed(range(len(group["params"]))):
            probe = WeightProbe(optimizer, number, place)
            head = _head_of(probe.gradient())
            if head is not None and head.numel() >= least_values:
                return probe
    return None


def read(tensor: Any, use: readback.Use) -> bool:
    """Calls `use` with the tensor's first values, or returns False if this rank has none."""
    head = _head_of(tensor)
    if head is not None:
        readback.later(head, use)
    return head is not None


def _head_of(tensor: Any) -> Any:
    local = None if tensor is None else holdings.local(tensor)
    if local is None or not local.numel():
        return None
    if not local.is_contiguous():  # as in channels-last; one value needs no kernel either
        return local.as_strided((1,), (1,))
    return local.view(-1)[:_VALUES]
