"""These events describe the data in a model: tensors, ids, features and regrouping."""

from typing import ClassVar

from distlog.events.codec import Part, Payload


class Statistics(Part, kw_only=True):
    """min, max, mean and std (of the population) are over the finite values."""

    name: str  # where in the module's output, such as "" or "[0]" or "[user_id]"
    shape: list[int]
    dtype: str
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    std: float | None = None
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    kept: str | None = None  # a safetensors file in the writer's folder


class Tensors(Payload, kw_only=True):
    kind: ClassVar[str] = "torch.tensors"
    essential: ClassVar[bool] = False
    module: str
    call: int  # a module may be called several times in a step
    gradient: bool
    tensors: list[Statistics]


class Watching(Payload, kw_only=True):
    kind: ClassVar[str] = "torch.watching"
    modules: list[str]
    unmatched: list[str]  # patterns
    compiled: list[str]  # matching modules whose calls cannot be seen


class KeepLimit(Payload, kw_only=True):
    """The rank has used up its share of DISTLOG_WATCH_KEEP."""

    kind: ClassVar[str] = "torch.keep_limit"


class Finiteness(Payload, kw_only=True):
    """The root model's inputs or loss have stopped or started being finite."""

    kind: ClassVar[str] = "torch.finiteness"
    inputs: list[str]  # those that hold NaN or infinity
    loss: float | None = None  # or the largest value of the first output, where that is no scalar
    checked_before: int | None = None  # the step of the previous check


class FrequentFiniteness(Finiteness, kw_only=True):
    """A loss that comes and goes would fill the essential lane. Later changes take the other."""

    essential: ClassVar[bool] = False


class BadIds(Part, kw_only=True):
    table: str
    feature: str
    limit: int
    count: int
    example: int


class OutOfRange(Payload, kw_only=True):
    kind: ClassVar[str] = "torchrec.out_of_range"
    module: str
    features: list[BadIds]


class FrequentOutOfRange(OutOfRange, kw_only=True):
    essential: ClassVar[bool] = False


class Features(Payload, kw_only=True):
    """Gives the layout of a sharded module's first batch, and each later change of it."""

    kind: ClassVar[str] = "torchrec.features"
    alike_on_ranks: ClassVar[bool] = True
    call: int
    module: str
    first: bool
    keys: list[str]
    dtypes: dict[str, str]


class Regroup(Payload, kw_only=True):
    """Describes a KTRegroupAsDict, once as it is built and again at its first call."""

    kind: ClassVar[str] = "torchrec.regroup"
    groups: list[tuple[str, list[str]]]
    module: str | None = None
    inputs: list[list[tuple[str, int]]] = []  # each input's keys and widths, in order
    fused: bool | None = None
