"""These events show whether a model learns: they describe its weights, optimizers and batches."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload


class Optimizer(Payload, kw_only=True):
    """An optimizer has made its first step."""

    kind: ClassVar[str] = "torch.optimizer"
    name: str
    settings: dict[str, float]  # of its first group
    fused_tables: list[str] = []  # that it was given, and cannot update


class FusedRate(Payload, kw_only=True):
    """Names the tables that a series of learning rates belongs to."""

    kind: ClassVar[str] = "torchrec.fused_rate"
    series: str
    tables: list[str]


class CheckedWeight(NamedTuple):
    name: str
    values: int
    group: int  # its place in `groups`, or -1 if no replica of it is known


class CheckedWeights(Payload, kw_only=True):
    """Names the weights that a model's checksums cover from here on."""

    kind: ClassVar[str] = "torch.checked_weights"
    alike_on_ranks: ClassVar[bool] = True
    model: int
    groups: list[str]  # the ranks that should hold equal weights
    weights: list[CheckedWeight]  # each with the number of values that the rank holds
    pieces: list[int] = []  # the places of those whose other parts are on other ranks


class BufferSums(Payload, kw_only=True):
    """Holds checksums of the buffers that training leaves alone, which should be equal."""

    kind: ClassVar[str] = "torch.buffer_sums"
    alike_on_ranks: ClassVar[bool] = True
    model: int
    ranks: str
    buffers: dict[str, tuple[int, float, float]]  # by name: the values, their sum and their norm


class Checksums(Payload, kw_only=True):
    """A rank takes these after a backward pass, before the weights are updated."""

    kind: ClassVar[str] = "torch.checksums"
    essential: ClassVar[bool] = False
    model: int
    updates: int  # the optimizer steps that the model has had
    passes: int = 1  # the backward passes since the last of those
    sums: list[float]
    norms: list[float]
    # The rest are places in `weights`.
    frozen: list[int] = []
    without_gradient: list[int] = []
    in_no_optimizer: list[int] = []
    in_idle_optimizer: list[int] = []  # only optimizers that have made no step hold them
    is_wrapper_called: bool = True

    def fits(self, described: CheckedWeights) -> bool:
        return len(self.sums) == len(self.norms) == len(described.weights)

    def figures(self) -> Iterable[tuple[int, float, float]]:
        return zip(range(len(self.sums)), self.sums, self.norms, strict=True)


class SpotCheck(Payload, kw_only=True):
    """Holds the checksums of a few replicated weights, where full ones lie minutes apart."""

    kind: ClassVar[str] = "torch.spot_check"
    essential: ClassVar[bool] = False
    model: int
    updates: int
    weights: list[tuple[int, float, float]]  # a place in `CheckedWeights`, the sum and the norm

    def fits(self, described: CheckedWeights) -> bool:
        return all(0 <= place < len(described.weights) for place, _, _ in self.weights)

    def figures(self) -> Iterable[tuple[int, float, float]]:
        return self.weights


class Batch(Payload, kw_only=True):
    """Holds a fingerprint of the root model's inputs in one training call."""

    kind: ClassVar[str] = "torch.batch"
    essential: ClassVar[bool] = False
    fingerprint: int
    replicas: str = ""  # the ranks that should each have other data, where that is known
    epoch: int | None = None  # if this is one of its first batches
    samples: int = 0
    tokens: int = 0  # if the model is given rows of token ids


class Epoch(Payload, kw_only=True):
    """An epoch is a pass over a DataLoader whose batches the model trains on."""

    kind: ClassVar[str] = "torch.epoch"
    essential: ClassVar[bool] = False
    number: int
    loader: int
    shuffles: bool
    order: list[int] = []  # a DistributedSampler's seed and epoch
    divisions: list[int] = []  # into how many parts each sampler divides it, the outermost first
    site: str | None = None


class FeaturesWithIds(Payload, kw_only=True):
    """These features had no id in a sharded module's earlier batches, and have one now."""

    kind: ClassVar[str] = "torchrec.features_with_ids"
    features: list[str]
