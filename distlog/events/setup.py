"""Events about what a rank was given, which should agree with what the others were given."""

from typing import ClassVar, NamedTuple

from distlog.events.codec import Payload

TRAINED, FROZEN, BUFFER = "trained", "frozen", "buffer"


class Weight(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    role: str


class Replica(Payload, kw_only=True):
    """A model as it is handed to DDP or FSDP, before those compare or split it."""

    kind: ClassVar[str] = "torch.replica"
    alike_on_ranks: ClassVar[bool] = True
    wrapper: str
    ranks: str  # that should have the same model
    number: int  # among the replicas of those ranks
    weights: list[Weight]


class UnusedParameters(Payload, kw_only=True):
    """The names behind the indices in DDP's error."""

    kind: ClassVar[str] = "torch.unused_parameters"
    names: list[str]


class NodeSetup(Payload, kw_only=True):
    """From each node's first rank, when it has joined the others."""

    kind: ClassVar[str] = "job.setup"
    script: str
    digests: dict[str, str]  # of the script and the user's own modules, by module name
    arguments: list[str]
    versions: dict[str, str]
    environment: dict[str, str]
