"""These structs hold a plan, and are also the JSON of `distlog plan`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from distlog.analysis.wording import number
from distlog.events.advice import GivenConstraints
from distlog.events.sharding import PlannerCall, Sharding, Storage, TableConfig
from distlog.events.tables import UnshardedTable

Key = tuple[str, str]  # module and table


class Amounts(msgspec.Struct, kw_only=True, gc=False):
    """These amounts add up from shards to a rank. None means unknown."""

    estimated_bytes: int | None = None
    estimated_device_bytes: int | None = None  # the part in HBM; on CPU, all of it
    estimated_ms: float | None = None
    allocated_bytes: int | None = None
    allocated_device_bytes: int | None = None
    optimizer_bytes: int | None = None  # this and the next are parts of allocated_bytes
    itep_bytes: int | None = None
    lookups: float | None = None  # ids a step, each weighted by the shard's share of the width
    lookup_ms: float | None = None  # a step's lookups, their backward pass and the fused optimizer


class Shard(Amounts, kw_only=True):
    rank: int
    offsets: list[int]
    sizes: list[int]
    estimated_terms_ms: dict[str, float] | None = None


class Drift(msgspec.Struct, kw_only=True):
    """A table's ids per sample have changed for good, starting between two sampled steps."""

    before: float
    after: float
    last_step_before: int
    first_step_after: int

    @property
    def text(self) -> str:
        return (
            f"drifted from {number(self.before)} to {number(self.after)} ids a sample, beginning"
            f" between steps {self.last_step_before} and {self.first_step_after}"
        )


class Table(msgspec.Struct, kw_only=True):
    name: str
    module: str
    sharding_type: str
    compute_kernel: str
    rows: int
    dim: int
    dtype: str
    features: list[str]
    optimizer: str | None = None
    learning_rate: float | None = None
    assumed_ids_per_sample: float | None = None  # by the planner, summed over the features
    ids_per_sample: dict[str, float] | None = None  # measured, by feature
    # The bags of each feature in a batch, where that is variable. A bag then counts as a sample.
    batch_sizes: dict[str, float] | None = None
    drift: Drift | None = None
    is_apportioned: bool = False  # its `lookup_ms` is a part of a kernel's that has other tables
    shards: list[Shard]

    @property
    def key(self) -> Key:
        return self.module, self.name

    @property
    def lookups(self) -> float:
        return total(self.shards, "lookups") or 0

    @property
    def measured_constraints(self) -> dict[str, list[float]]:
        """Returns the fields of ParameterConstraints that tell a planner of the measured ids."""
        factors = [max(round(ids, 2), 0.01) for ids in (self.ids_per_sample or {}).values()]
        if not self.batch_sizes:
            return {"pooling_factors": factors}
        bags: list[float] = [max(round(size), 1) for size in self.batch_sizes.values()]
        return {"pooling_factors": factors, "batch_sizes": bags}


class RankTotal(Amounts, kw_only=True):
    rank: int
    shards: int
    capacity_bytes: int | None = None  # what the planner was told: HBM, or on CPU host memory
    device_memory_bytes: int | None = None  # what there is; a host's ranks share its memory
    step_ms: float | None = None  # host time, like the phases
    phases_ms: dict[str, float] = {}
    measured_terms_ms: dict[str, float] = {}  # named as in a shard's estimated_terms_ms


class Partitioner(msgspec.Struct, kw_only=True):
    name: str
    settings: dict[str, Any]
    calls: int


class Proposer(msgspec.Struct, kw_only=True):
    name: str
    proposals: int  # without those that an earlier proposer made
    fitting: int
    best_rating: float | None  # by the perf model, and lower is better
    has_won: bool


class Replication(msgspec.Struct, kw_only=True):
    """Under 2D sharding each group holds all tables, and `sync()` averages the groups' copies."""

    groups: list[list[int]]
    settings: dict[str, Any] = {}
    syncs: int | None = None
    batches_per_sync: float | None = None
    sync_ms: float | None = None  # the median call
    sync_bytes: int | None = None  # of the rank that has most


class Cache(msgspec.Struct, kw_only=True):
    """Describes a UVM cache of these tables, over all ranks that have one."""

    tables: list[str]
    ranks: list[int]
    load_factor: float
    miss_rate: float | None  # rows fetched from the host, as a share of these tables' lookups
    predicted_miss_rate: float
    predicted_from: str  # "ids" with DISTLOG_IDS, and otherwise "load_factor"


class Timing(msgspec.Struct, kw_only=True):
    """Describes the steps in which lookups were timed, which says how far those times hold."""

    steps: int
    spread: float  # of the lookups' time between steps: the standard deviation over the median
    # These shares of a rank's time are the largest that any rank has.
    cpu_wait_share: float
    loader_wait_share: float  # spent on waiting for batches that a loader's workers make
    own_step_ms: float  # the least of any rank: its mean step, without its waits for a CPU
    is_only_plan: bool  # the job trained under no other plan


class Plan(msgspec.Struct, kw_only=True):
    attempt: int
    applied_by: str | None  # None for a plan that was only planned
    world_size: int
    device: str
    batch_size: int | None = None
    measured_batch_size: float | None = None
    timing: Timing | None = None
    partitioner: Partitioner | None = None
    proposers: list[Proposer] = []  # from TorchRec 1.7 on
    estimators: list[str] = []
    error: str | None = None
    tables: list[Table] = []
    ranks: list[RankTotal] = []
    replication: Replication | None = None
    caches: list[Cache] = []


class SourcedPlan(NamedTuple):
    """Holds a plan with the events that it was read from."""

    plan: Plan
    call: PlannerCall | None
    configs: dict[Key, TableConfig]
    applied: list[Sharding]
    given: GivenConstraints | None = None  # through DISTLOG_CONSTRAINTS
    unsharded: Sequence[UnshardedTable] = ()  # the model's other tables

    @property
    def constraints_of_script(self) -> dict[str, dict[str, Any]]:
        if self.given:
            return self.given.of_script
        return self.call.constraints if self.call else {}


def on_device(storage: Storage, device: str) -> int:
    return storage.ddr_bytes if device == "cpu" else storage.hbm_bytes


def of_rank(storages: list[Storage], rank: int) -> Storage:
    return storages[rank % len(storages)]


def total(items: Iterable[Amounts], field: str) -> Any:
    values = [value for item in items if (value := getattr(item, field)) is not None]
    return sum(values) if values else None


def rank_totals(plan: Plan, call: PlannerCall | None) -> list[RankTotal]:
    held: dict[int, list[Shard]] = {rank: [] for rank in range(plan.world_size)}
    for table in plan.tables:
        for shard in table.shards:
            held.setdefault(shard.rank, []).append(shard)
    totals = [RankTotal(rank=rank, shards=len(shards)) for rank, shards in sorted(held.items())]
    for field in Amounts.__struct_fields__:
        sums = [total(held[rank.rank], field) for rank in totals]
        nothing = None if all(value is None for value in sums) else 0
        for rank, value in zip(totals, sums, strict=True):
            setattr(rank, field, value if rank.shards else nothing)
    if call and (topology := call.topology):
        for rank in totals:
            capacity = of_rank(topology.capacity, rank.rank)
            rank.capacity_bytes = on_device(capacity, topology.compute_device)
    return totals


def imbalance(values: Sequence[float | None]) -> float | None:
    """Returns the largest value as a multiple of the mean."""
    known = [value for value in values if value is not None]
    return max(known) * len(known) / sum(known) if sum(known) else None


def lookup_balance(plan: Plan) -> float | None:
    return imbalance([rank.lookups for rank in plan.ranks])
