"""topology_mismatch: the planner's topology is not the machine that the job ran on."""

from collections.abc import Iterator

from distlog.analysis.findings import facts
from distlog.analysis.findings.check import Check, Scope, Stage
from distlog.analysis.findings.finding import NOTE, WARNING, Finding
from distlog.analysis.plans import Plan, SourcedPlan, plans_in_use
from distlog.analysis.record import Record
from distlog.analysis.wording import count, number, size
from distlog.events.ranks import name_ranks, parse_ranks
from distlog.events.sharding import Topology

_Mismatch = tuple[bool, str, str, str]  # whether it matters, what, its effect, the line to change
_DIFFERENT = 1.15  # a GPU shows a few percent less than its name says
_TIGHT = 0.8  # a share of the memory; the dense part and activations need the rest
_OTHER_BATCH = 2  # a batch size that is off by less than this factor is not worth a note
_BY_HOST = ("table_row_wise", "table_column_wise", "grid_shard")


def find(record: Record) -> Iterator[Finding]:
    for sourced in plans_in_use(record):
        yield from _of_plan(record, sourced)


def _of_plan(record: Record, sourced: SourcedPlan) -> Iterator[Finding]:
    if not (sourced.applied and sourced.call and sourced.call.topology):
        return
    topology, plan = sourced.call.topology, sourced.plan
    hosts = record.manifest.attempt(plan.attempt).hosts
    for matters, what, effect, line in (
        *_ranks(sourced, topology, hosts),
        *_memory(plan, topology, hosts),
        *_batch(plan),
    ):
        yield Finding(
            code="topology_mismatch",
            severity=WARNING if matters else NOTE,
            attempt=plan.attempt,
            summary=f"the planner assumed {what}.",
            evidence=[effect],
            advice=f"Pass {line}.",
        )


def _ranks(
    sourced: SourcedPlan, topology: Topology, hosts: dict[str, list[int]]
) -> Iterator[_Mismatch]:
    plan, real = sourced.plan, len(parse_ranks(sourced.applied[0].group))
    if topology.world_size != real:
        idle = [rank.rank for rank in plan.ranks if not rank.shards]
        absent = [rank.rank for rank in plan.ranks if rank.rank >= plan.world_size]
        effect = f"No table is on {name_ranks(idle)}." if idle else "Every rank holds a table."
        if absent:
            effect = f"The plan puts tables on {name_ranks(absent)}, which the job does not have."
        crowded = any(rank.shards > 1 for rank in plan.ranks)
        what = f"{count(topology.world_size, 'rank')}, and the job has {real}"
        yield bool(absent or (idle and crowded)), what, effect, f"Topology(world_size={real})"
    if topology.compute_device != plan.device != "meta":
        what = f"{topology.compute_device}, and the tables are on {plan.device}"
        effect = "The planner's options, capacities and time estimates are for another device."
        yield True, what, effect, f"Topology(compute_device={plan.device!r})"
    local = max(map(len, hosts.values()), default=real)
    if plan.device != "cpu" and len(hosts) > 1 and topology.local_world_size != min(local, real):
        by_host = any(t.sharding_type in _BY_HOST and len(t.shards) > 1 for t in plan.tables)
        what = f"{topology.local_world_size} ranks a host, and the job has {local}"
        effect = (
            "The planner counts traffic between hosts at the speed of traffic within a host, or the"
            " reverse."
        )
        yield by_host, what, effect, f"Topology(local_world_size={local})"


def _memory(plan: Plan, topology: Topology, hosts: dict[str, list[int]]) -> Iterator[_Mismatch]:
    measured = [rank for rank in plan.ranks if rank.device_memory_bytes and rank.capacity_bytes]
    if not measured or topology.compute_device != plan.device:
        return
    fullest = max(measured, key=lambda rank: rank.allocated_device_bytes or 0)
    told, real = fullest.capacity_bytes or 0, fullest.device_memory_bytes or 0
    used = fullest.allocated_device_bytes or 0
    if plan.device == "cpu":
        peers = next((ranks for ranks in hosts.values() if fullest.rank in ranks), [fullest.rank])
        used = sum(r.allocated_device_bytes or 0 for r in measured if r.rank in peers) // len(peers)
        real //= len(peers)
    what = f"{size(told)} a rank, and a rank has {size(real)}"
    line = f"Topology({'ddr_cap' if plan.device == 'cpu' else 'hbm_cap'}={real:_})"
    tight = used > real * _TIGHT
    # Few people set ddr_cap, so on CPU a difference alone is not worth a line.
    if told > real * _DIFFERENT and (tight or plan.device != "cpu"):
        yield tight, what, f"The tables take {size(used)} on rank {fullest.rank}.", line
    elif real > told * _DIFFERENT and plan.device != "cpu":
        offloaded = [table for table in plan.tables if "uvm" in table.compute_kernel]
        effect = f"{count(len(offloaded), 'table')} went to host memory for lack of HBM."
        yield bool(offloaded), what, effect, line


def _batch(plan: Plan) -> Iterator[_Mismatch]:
    told, real = plan.batch_size, plan.measured_batch_size
    if told and real and max(told / real, real / told) >= _OTHER_BATCH:
        what = f"batches of {told}, and a rank's batches have {number(real)} samples"
        effect = (
            "The planner's estimates of time, and of memory for inputs and outputs, are off by the"
            " same factor."
        )
        yield False, what, effect, f"EmbeddingShardingPlanner(batch_size={round(real)})"


CHECK = Check(
    Stage.PLANNER_INPUTS,
    find,
    {
        "topology_mismatch": Scope(
            (facts.planner_calls, facts.sharded_tables),
            "the planner's ranks, device, memory and batch size were close to the job's",
        )
    },
)
