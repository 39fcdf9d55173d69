"""These events say when a job sets its gradients to zero."""

from typing import ClassVar

from distlog.events.codec import Payload


class Zeroing(Payload, kw_only=True):
    """A rank records this at an optimizer's sampled updates, until it has seen a zeroing."""

    kind: ClassVar[str] = "torch.zeroing"
    optimizer: str  # its class
    number: int  # optimizers are numbered in the order of their first updates
    is_kept: bool  # the passes for this update were added to the gradient of the update before


class DiscardedPasses(Payload, kw_only=True):
    """One line made all the passes of an update, and the gradients were zeroed between them."""

    kind: ClassVar[str] = "torch.discarded_passes"
    optimizer: str  # its class
    passes: int
    lost_passes: int  # those before the last zeroing
    site: str | None = None  # of the backward passes
