"""This event says whether a job sets its gradients to zero between its updates."""

from typing import ClassVar

from distlog.events.codec import Payload


class Zeroing(Payload, kw_only=True):
    """A rank records this at an optimizer's sampled updates, until it has seen a zeroing."""

    kind: ClassVar[str] = "torch.zeroing"
    optimizer: str  # its class
    number: int  # optimizers are numbered in the order of their first updates
    is_kept: bool  # the passes for this update were added to the gradient of the update before
