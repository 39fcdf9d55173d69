"""These events show what an optimizer's updates do to each weight."""

from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload


class Updated(NamedTuple):
    name: str
    model: int
    group: int  # its parameter group
    dtype: str
    values: int  # that this rank holds
    whole_values: int  # 0 if the ranks' pieces have to be added up


class UpdatedWeights(Payload, kw_only=True):
    """Names the weights of one optimizer whose updates are measured."""

    kind: ClassVar[str] = "torch.updated_weights"
    alike_on_ranks: ClassVar[bool] = True
    number: int
    optimizer: str  # its class, with the module in front
    weights: list[Updated]


class WeightUpdate(Payload, kw_only=True):
    """Holds the norms of one update, over this rank's piece of each weight."""

    kind: ClassVar[str] = "torch.weight_update"
    essential: ClassVar[bool] = False
    of: int  # the number of its `UpdatedWeights`
    rates: list[float | None]  # by parameter group; None if the rate is a tensor
    gradients: list[float | None]  # None if there is none, or it is sparse or not yet reduced
    # The rest are estimated from evenly spaced values.
    weights: list[float]
    updates: list[float]
    # For weights of 16 bits: their place, the values with a gradient, and those that changed.
    changed: list[tuple[int, int, int]] = []


class ClippedWhileScaled(Payload, kw_only=True):
    """Gradients were clipped before a GradScaler unscaled them. The first time is recorded."""

    kind: ClassVar[str] = "torch.clipped_while_scaled"
    max_norm: float
    scale: float
