"""These events describe TorchRec's planner and the plans that ranks apply."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from distlog.events.codec import Part, Payload

DATA_PARALLEL = "data_parallel"
IN_DEVICE_MEMORY = ("fused", "dense")  # the other kernels keep their tables on the host or a disk
UVM_CACHING = "fused_uvm_caching"
ROW_WISE = ("row_wise", "table_row_wise", "grid_shard")
UNBOUNDED_ROWS = 1 << 62  # ZCH's default range, in which any hash is an id


class Component(Part, kw_only=True):
    """Describes a partitioner, proposer, estimator, sharder or reservation, with its settings."""

    name: str
    module: str
    settings: dict[str, Any] = {}


class Storage(Part, kw_only=True):
    hbm_bytes: int = 0
    ddr_bytes: int = 0
    ssd_bytes: int = 0

    @property
    def total(self) -> int:
        return self.hbm_bytes + self.ddr_bytes + self.ssd_bytes


class Estimate(Part, kw_only=True):
    storage: Storage
    total_ms: float
    terms_ms: dict[str, float]


class Shards(Part, kw_only=True):
    """Stands for `count` equal shards on consecutive ranks, each `stride` beyond the last.

    Spelt out, a row-wise table on 1,024 ranks would put 1,024 shards in each rank's record.
    """

    rank: int
    offsets: list[int]
    sizes: list[int]
    estimate: Estimate | None = None
    count: int = 1
    stride: list[int] = []


def pack(shards: Iterable[Shards]) -> list[Shards]:
    runs: list[Shards] = []
    for shard in shards:
        last = runs[-1] if runs else None
        if last and (last.rank + last.count, last.sizes) == (shard.rank, shard.sizes):
            gap = [b - a for a, b in zip(last.offsets, shard.offsets, strict=True)]
            stride = last.stride or gap
            if gap == [s * last.count for s in stride] and last.estimate == shard.estimate:
                last.count, last.stride = last.count + 1, stride
                continue
        runs.append(replace(shard))
    return runs


def unpack(runs: Iterable[Shards]) -> Iterator[Shards]:
    for run in runs:
        for index in range(run.count):
            stride = run.stride or [0] * len(run.offsets)
            offsets = [at + index * step for at, step in zip(run.offsets, stride, strict=True)]
            yield Shards(
                rank=run.rank + index, offsets=offsets, sizes=run.sizes, estimate=run.estimate
            )


class TableConfig(Part, kw_only=True):
    name: str
    module: str
    module_type: str
    sharder: str
    rows: int
    dim: int
    dtype: str
    features: list[str]
    pooling: str | None = None  # None for a sequence table
    weighted: bool = False
    optimizer: str | None = None  # set through apply_optimizer_in_backward
    logical_rows: int | None = None  # the ids that ITEP or ZCH map onto `rows`
    remapped_by: str | None = None  # itep or zch


class Placement(Part, kw_only=True):
    name: str
    module: str
    sharding_type: str
    compute_kernel: str
    shards: list[Shards]


class Option(Part, kw_only=True):
    """An option is one way to shard a table, with its estimates summed over its shards."""

    sharding_type: str
    compute_kernel: str
    shard_count: int
    storage: Storage
    largest_shard: Storage
    total_ms: float
    slowest_shard_ms: float


class Candidates(Part, kw_only=True):
    name: str
    module: str
    offered: dict[str, list[str]]  # the sharder's kernels by sharding type, before constraints
    options: list[Option] = []
    ids_per_sample: float | None = None  # as the options assume, summed over the features


class Topology(Part, kw_only=True):
    world_size: int
    local_world_size: int
    compute_device: str
    capacity: list[Storage]  # one entry where all ranks are alike
    settings: dict[str, Any] = {}


class Reservation(Part, kw_only=True):
    policy: Component
    available: list[Storage] = []  # what is left for tables, laid out like Topology.capacity
    dense: Storage | None = None
    inputs: Storage | None = None


class Proposals(Part, kw_only=True):
    """Sums up one proposer's work. A proposal that an earlier one made does not count again."""

    proposer: str
    made: int
    fitting: int
    best_rating: float | None = None  # by the perf model, and lower is better


class PlannerFailure(Part, kw_only=True):
    type: str
    message: str
    reason: str | None = None


class PlannerCall(Payload, kw_only=True):
    kind: ClassVar[str] = "torchrec.planner"
    alike_on_ranks: ClassVar[bool] = True
    planner: str
    duration_ms: float
    topology: Topology | None = None
    batch_size: int | None = None
    constraints: dict[str, dict[str, Any]] = {}  # only the fields that the user set
    reservation: Reservation | None = None
    sharders: list[Component] = []
    proposers: list[Component] = []
    proposals: list[Proposals] = []
    enumerator: Component | None = None
    estimators: list[Component] = []
    perf_model: Component | None = None
    callbacks: list[str] = []
    partitioner: Component | None = None
    partitioner_calls: int = 0
    tables: list[TableConfig] = []
    candidates: list[Candidates] = []
    plan: list[Placement] = []
    error: PlannerFailure | None = None


class Sharding(Payload, kw_only=True):
    """A rank records one module's plan just before it applies the plan."""

    kind: ClassVar[str] = "torchrec.sharding"
    alike_on_ranks: ClassVar[bool] = True
    call: int  # counts the rank's sharding calls; one call may shard several modules
    route: str
    module: str
    group: str  # the global ranks that share this plan
    global_ranks: bool = False  # DMPCollection renumbers its plan; others count within the group
    device: str
    sharder: Component
    tables: list[TableConfig]
    plan: list[Placement]
    modules: list[str] = []  # every module in the call's plan, where it was given one
    whole_bytes: dict[str, int] = {}  # of the tables that were not built on the meta device
