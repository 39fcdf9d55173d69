"""These events measure what the planner only estimated."""

from typing import ClassVar

from distlog.events.codec import Part, Payload


class AllocatedShard(Part, kw_only=True):
    table: str
    offsets: list[int]
    weight_bytes: int
    optimizer_bytes: int
    itep_bytes: int = 0
    cache_bytes: int = 0  # in HBM, for a table in host memory
    optimizer: str | None = None  # None where the script's dense optimizer updates the table
    learning_rate: float | None = None
    settings: dict[str, float] = {}  # the optimizer's others, by torch's names


class Allocation(Payload, kw_only=True):
    kind: ClassVar[str] = "torchrec.allocation"
    call: int  # with `module`, this names the torchrec.sharding event
    module: str
    device_memory_bytes: int | None = None  # the GPU's, or else the host's
    shards: list[AllocatedShard]


class LearningRates(Payload, kw_only=True):
    """The fused optimizers' rates have changed. These are the new ones, by table."""

    kind: ClassVar[str] = "torchrec.learning_rates"
    essential: ClassVar[bool] = False
    call: int
    module: str
    rates: dict[str, float]


class Inputs(Payload, kw_only=True):
    """Describes one sampled batch, as this rank sends it to a sharded module."""

    kind: ClassVar[str] = "torchrec.inputs"
    essential: ClassVar[bool] = False
    call: int
    module: str
    samples: int
    ids: dict[str, int]  # by feature
    bags: dict[str, int] = {}  # by feature, where the batch has a variable number of them
    evaluating: bool = False


def turns_of(ranks: int) -> int:
    """Returns N, where one rank in N records each `Inputs`. N is odd, unlike a node's size."""
    return ranks // 64 | 1


class Served(Payload, kw_only=True):
    """Counts a sampled batch's ids that reached this rank's row-wise shards, which shows skew."""

    kind: ClassVar[str] = "torchrec.served"
    essential: ClassVar[bool] = False
    call: int
    module: str
    ids: dict[str, int]
    evaluating: bool = False


class Phases(Payload, kw_only=True):
    """Splits the host time of one sampled `progress()` call by TorchRec's names for its parts."""

    kind: ClassVar[str] = "torchrec.phases"
    essential: ClassVar[bool] = False
    phases_ms: dict[str, float]


class Pipelining(Payload, kw_only=True):
    kind: ClassVar[str] = "torchrec.pipelining"
    pipeline: str
    pipelined: list[str]
    computed_by: dict[str, str]  # what makes the input of a module that is not pipelined
    untraced: list[str]  # sharded modules that the pipeline's trace never reached
