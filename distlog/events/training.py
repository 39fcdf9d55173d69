"""These events describe a TorchRec model while it trains."""

from typing import Any, ClassVar

from distlog.events.codec import Part, Payload


class Pipeline(Payload, kw_only=True):
    kind: ClassVar[str] = "torchrec.pipeline"
    name: str
    module: str
    bases: list[str]
    arguments: dict[str, Any]


class PrunedTable(Part, kw_only=True):
    name: str
    rows: int
    logical_rows: int


class Itep(Payload, kw_only=True):
    kind: ClassVar[str] = "torchrec.itep"
    enabled: bool
    pruning_interval: int
    tables: list[PrunedTable]


class ItepState(Payload, kw_only=True):
    """A row-wise ITEP module has put its mapping of ids into a state dict, or has loaded it."""

    kind: ClassVar[str] = "torchrec.itep_state"
    essential: ClassVar[bool] = False
    saved_tables: list[str] = []
    loaded_keys: int = 0
    missing_keys: list[str] = []  # the first ten


class Zch(Payload, kw_only=True):
    """Holds the settings of the managed-collision modules of one collection."""

    kind: ClassVar[str] = "torchrec.zch"
    alike_on_ranks: ClassVar[bool] = True
    tables: dict[str, dict[str, Any]]


class ShardEviction(Part, kw_only=True):
    table: str
    row_offset: int  # column-wise shards share it, and report the same evictions
    rows: int
    logical_rows: int | None = None
    evicted_rows: int
    used_rows: int | None = None
    buffer_bytes: int = 0  # what the method itself keeps for this shard


class Eviction(Payload, kw_only=True):
    """Describes one pruning pass over a rank's shards."""

    kind: ClassVar[str] = "torchrec.eviction"
    method: str
    iteration: int
    shards: list[ShardEviction]
    resets_rows: bool | None = None  # ITEP's early passes leave an evicted row its old weights


class ZchEviction(Eviction, kw_only=True):
    """These can come at every step, so they go to the lane that may be trimmed."""

    essential: ClassVar[bool] = False


class Unmapped(Part, kw_only=True):
    table: str
    ids: int
    unmapped: int  # they share ITEP's row 0, or ZCH's last row


class Remapping(Payload, kw_only=True):
    """Describes one sampled batch on its way through ITEP or ZCH."""

    kind: ClassVar[str] = "torchrec.remapping"
    essential: ClassVar[bool] = False
    method: str
    iteration: int
    tables: list[Unmapped]
