"""These events describe what a TorchRec plan does not: other tables, replicas and caches."""

from typing import Any, ClassVar

from distlog.events.codec import Part, Payload


class UnshardedTable(Part, kw_only=True):
    name: str
    module: str
    module_type: str
    rows: int
    dim: int
    dtype: str
    features: list[str] = []
    weight_bytes: int | None = None  # None where a wrapper such as FSDP has split the weight


class Unsharded(Payload, kw_only=True):
    """Lists the tables that are left in a model after TorchRec has sharded it."""

    kind: ClassVar[str] = "torchrec.unsharded"
    alike_on_ranks: ClassVar[bool] = True
    call: int  # as in torchrec.sharding
    tables: list[UnshardedTable]


class BadLengths(Payload, kw_only=True):
    """A batch's lengths claim more ids than it has."""

    kind: ClassVar[str] = "torchrec.bad_lengths"
    module: str
    claimed_ids: int
    ids: int


class TwoDimensions(Payload, kw_only=True):
    """Holds the settings of a DMPCollection. Its groups are those of torchrec.sharding."""

    kind: ClassVar[str] = "torchrec.sharding_2d"
    call: int
    settings: dict[str, Any]


class ShardSum(Part, kw_only=True):
    module: str
    table: str
    offsets: list[int]
    values: int
    sum: float
    norm: float


class TableSums(Payload, kw_only=True):
    """Holds checksums of a rank's replicated shards, before a lookup or just after `sync()`."""

    kind: ClassVar[str] = "torchrec.table_sums"
    essential: ClassVar[bool] = False
    call: int
    batches: int  # that the tables have trained on
    syncs: int  # the calls of `sync()` so far
    is_after_sync: bool = False
    shards: list[ShardSum]


class Sync(Payload, kw_only=True):
    """Describes a sampled call of `DMPCollection.sync()`, or the last one."""

    kind: ClassVar[str] = "torchrec.sync"
    essential: ClassVar[bool] = False
    call: int
    syncs: int  # so far, with this one
    batches: int
    duration_ms: float | None = None
    synced_bytes: int | None = None


class UvmCache(Payload, kw_only=True):
    """Describes the cache of one FBGEMM kernel. The counts are totals, where FBGEMM keeps them."""

    kind: ClassVar[str] = "torchrec.uvm_cache"
    essential: ClassVar[bool] = False
    call: int
    module: str
    tables: list[str]
    uncached_tables: list[str] = []  # in the same kernel, so their ids count in `lookups`
    table_rows: int
    cache_rows: int
    lookups: int | None = None
    misses: int | None = None  # an id counts once in a batch
