"""These events say how a job divides its model and its batches among the ranks."""

from typing import ClassVar

from distlog.events.codec import Payload

# The axes. Ranks along the data axis take different batches, and along the next three they share.
DATA, TENSOR, CONTEXT, PIPELINE, UNKNOWN = "data", "tensor", "context", "pipeline", "unknown"


class RankLayout(Payload, kw_only=True):
    """Holds one rank's view of the layout. The latest such event counts."""

    kind: ClassVar[str] = "torch.layout"
    number: int = 0  # it rises from one of a rank's events to the next
    # The rank's group on each axis. That of data includes the context group if gradients are
    # reduced over both, and the unknown one is a DeviceMesh that nothing else explains.
    groups: dict[str, str]
    stages: list[int] = []  # of the pipeline, that the rank holds
    needs_same_batch: bool = False  # in its tensor group; a layer may gather the batch instead
    has_own_rows: bool = False  # its tensor group's ranks each bring a part of the batch's rows
    # These count the whole weights of the rank's stages, without TorchRec's tables.
    parameters: int | None = None
    frozen_parameters: int = 0


class WholeBatch(Payload, kw_only=True):
    """Holds a fingerprint of a batch before context parallelism takes this rank's part of it."""

    kind: ClassVar[str] = "torch.whole_batch"
    essential: ClassVar[bool] = False
    fingerprint: int


class MissingGradients(Payload, kw_only=True):
    """FSDP is about to reduce gradients without those of some trainable parameters.

    It is recorded when the names change, so an empty list says that none is missing any more.
    """

    kind: ClassVar[str] = "torch.missing_gradients"
    first_parameter: str  # of those that FSDP reduces in one call
    ranks: str  # that reduce together
    names: list[str]
