"""Events about a TorchRec model while it trains."""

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


class ShardEviction(Part, kw_only=True):
    table: str
    row_offset: int  # column-wise shards share it, and report the same evictions
    rows: int
    logical_rows: int
    evicted_rows: int


class Eviction(Payload, kw_only=True):
    """One pruning pass over a rank's shards."""

    kind: ClassVar[str] = "torchrec.eviction"
    method: str
    iteration: int
    shards: list[ShardEviction]
