"""These events hold what DISTLOG_IDS records of the ids that reach a rank."""

from typing import ClassVar

from distlog.events.codec import Part, Payload

ROW_BLOCKS = 128


class ShardIds(Part, kw_only=True):
    table: str
    row_offset: int  # the replicas of a shard share it
    lookups: int
    distinct_ids: int
    registers: str = ""  # a replica's HyperLogLog in base64, since its peers see the same ids
    hot_ids: list[tuple[int, int]] = []  # each with its lookups
    misses: list[tuple[int, int]] = []  # rows of an LRU cache, and the lookups that it misses
    by_lookups: list[tuple[float, float]] = []  # lookups of an id, and how many ids have as many
    row_blocks: list[int] = []  # lookups in each of ROW_BLOCKS equal parts of the whole table


class IdProfile(Payload, kw_only=True):
    """A profile covers all of a sharded module's batches so far, so only the latest counts."""

    kind: ClassVar[str] = "torchrec.ids"
    essential: ClassVar[bool] = False
    call: int
    module: str
    batches: int
    shards: list[ShardIds]
