"""These events describe what a rank was given, which should be the same on its peers."""

from typing import Any, ClassVar, NamedTuple

from distlog.events.codec import Payload

TRAINED, FROZEN, BUFFER = "trained", "frozen", "buffer"


class Weight(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    role: str


class Replica(Payload, kw_only=True):
    """Describes a model as it is handed to DDP or FSDP, before they compare or split it."""

    kind: ClassVar[str] = "torch.replica"
    alike_on_ranks: ClassVar[bool] = True
    wrapper: str
    ranks: str  # that should have the same model
    number: int  # among the replicas of those ranks
    weights: list[Weight]


class UnusedParameters(Payload, kw_only=True):
    """Names the parameters that DDP's error gives only by index."""

    kind: ClassVar[str] = "torch.unused_parameters"
    names: list[str]


class NodeSetup(Payload, kw_only=True):
    """Each node's first rank records this once it has joined the other ranks."""

    kind: ClassVar[str] = "job.setup"
    script: str
    digests: dict[str, str]  # of the script and the user's own modules, by module name
    arguments: list[str]
    versions: dict[str, str]
    environment: dict[str, str]


class Configuration(Payload, kw_only=True):
    """Holds the settings in a file that the arguments name. Each node's first rank records it."""

    kind: ClassVar[str] = "job.configuration"
    alike_on_ranks: ClassVar[bool] = True
    option: str  # such as --config, and empty for a positional argument
    path: str
    settings: dict[str, Any] = {}  # by dotted name
    left_out: str | None = None  # why there are no settings
