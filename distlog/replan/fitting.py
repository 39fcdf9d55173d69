"""Fits the planner's bandwidths and its memory reservation to what a run measured.

Each term of the planner's estimate is some bytes over a bandwidth. So given the true pooling
factors, the ratio of a term to its measured time is the factor by which its bandwidth is off.
"""

import collections

import msgspec
from msgspec.structs import replace

from distlog.analysis.plans import SourcedPlan
from distlog.analysis.plans.shapes import rank_totals
from distlog.analysis.plans.step_cost import expected_cost
from distlog.analysis.record import Record
from distlog.analysis.timing import memory
from distlog.events import lookup_times as terms
from distlog.events.sharding import IN_DEVICE_MEMORY, PlannerCall, Storage

_MULTIPLIER = "bwd_compute_multiplier"
_EMBEDDING_EXCHANGES = (terms.FORWARD_EXCHANGE, terms.BACKWARD_EXCHANGE)
_OUTSIDE_TORCH_BYTES = 2 << 30  # for the CUDA context and NCCL's buffers, which torch cannot count


class Fit(msgspec.Struct):
    settings: dict[str, float] = {}  # of TorchRec's Topology; bandwidths are in bytes a ms
    factors: dict[str, float] = {}  # by which they multiply each term of an estimate
    reserved_bytes: int | None = None  # of a GPU, for all that is not a table
    hbm_bytes: int | None = None  # what that leaves for the tables

    def applied_to(self, call: PlannerCall) -> PlannerCall:
        assert call.topology
        topology = replace(call.topology, settings=call.topology.settings | self.settings)
        reservation = call.reservation
        if reservation and self.hbm_bytes is not None:
            others = reservation.available or topology.capacity
            available: list[Storage] = [replace(one, hbm_bytes=self.hbm_bytes) for one in others]
            reservation = replace(reservation, available=available)
        return replace(call, topology=topology, reservation=reservation)

    def rescale(self, sourced: SourcedPlan) -> None:
        """Changes a plan's estimates into those that the fitted planner makes of its shards."""
        for table in sourced.plan.tables:
            is_fitted = table.compute_kernel in IN_DEVICE_MEMORY
            factors = {t: f for t, f in self.factors.items() if is_fitted or t in terms.EXCHANGES}
            for shard in table.shards:
                if not (old := shard.estimated_terms_ms) or shard.estimated_ms is None:
                    continue
                new = {term: ms * factors.get(term, 1) for term, ms in old.items()}
                in_total = old.keys() - {terms.ID_EXCHANGE}  # the planner's total leaves it out
                shard.estimated_ms += sum(new[term] - old[term] for term in in_total)
                shard.estimated_terms_ms = new
        sourced.plan.ranks = rank_totals(sourced.plan, sourced.call)


def bandwidths(observed: SourcedPlan, recorded: SourcedPlan) -> Fit:
    """`observed` is a plan for the recorded job, with its measured pooling factors."""
    if observed.plan.error or not (topology := observed.call and observed.call.topology):
        return Fit()
    estimated: dict[str, float] = collections.defaultdict(float)
    exchanges_ms: dict[int, float] = collections.defaultdict(float)
    lookup_ms = 0.0
    for table in observed.plan.tables:
        for shard in table.shards:
            of_shard = shard.estimated_terms_ms or {}
            exchanges_ms[shard.rank] += sum(of_shard.get(term, 0) for term in _EMBEDDING_EXCHANGES)
            if table.compute_kernel in IN_DEVICE_MEMORY and shard.lookup_ms:
                lookup_ms += shard.lookup_ms
                for term in (terms.FORWARD, terms.BACKWARD):
                    estimated[term] += of_shard.get(term, 0)
    forward_ms, backward_ms = (
        sum(rank.measured_terms_ms.get(term, 0) for rank in recorded.plan.ranks)
        for term in (terms.FORWARD, terms.BACKWARD)
    )
    given, settings, factors = topology.settings, {}, {}
    of_memory = "ddr_mem_bw" if topology.compute_device == "cpu" else "hbm_mem_bw"
    is_measured = all((lookup_ms, forward_ms, backward_ms, *estimated.values()))
    if is_measured and given.get(of_memory) and given.get(_MULTIPLIER):
        share = lookup_ms / (forward_ms + backward_ms)
        factors[terms.FORWARD] = share * forward_ms / estimated[terms.FORWARD]
        factors[terms.BACKWARD] = share * backward_ms / estimated[terms.BACKWARD]
        settings[of_memory] = given[of_memory] / factors[terms.FORWARD]
        settings[_MULTIPLIER] = (
            given[_MULTIPLIER] * factors[terms.BACKWARD] / factors[terms.FORWARD]
        )
    is_on_one_host = topology.world_size <= topology.local_world_size
    of_links = "intra_host_bw" if is_on_one_host else "inter_host_bw"
    slowest_ms, cost = max(exchanges_ms.values()), expected_cost(observed, recorded)
    if slowest_ms and cost and cost.embedding_exchange_ms and given.get(of_links):
        factor = cost.embedding_exchange_ms / slowest_ms
        factors |= dict.fromkeys(terms.EXCHANGES, factor)
        settings[of_links] = given[of_links] / factor
    return Fit(settings, factors)


def with_reservation(
    fit: Fit, record: Record, recorded: SourcedPlan, wanted: PlannerCall, is_same_gpu: bool
) -> Fit:
    """Reserves the most that torch held of a GPU beside the tables. A host has no reservation."""
    plan = recorded.plan
    held = {peaks.rank: peaks.cuda_reserved_bytes for peaks in memory.peaks(record, plan.attempt)}
    beside = [
        peak - rank.allocated_device_bytes
        for rank in plan.ranks
        if (peak := held.get(rank.rank)) and rank.allocated_device_bytes is not None
    ]
    if not (plan.device == "cuda" and beside and wanted.topology):
        return fit
    reserved = max(*beside, 0) + _OUTSIDE_TORCH_BYTES
    capacity = min(rank.hbm_bytes for rank in wanted.topology.capacity)
    left = capacity - reserved
    if is_same_gpu:
        # The script may state less than the GPU has. What the run's tables took did fit.
        real = min(rank.device_memory_bytes or capacity for rank in plan.ranks)
        used = max(rank.estimated_device_bytes or 0 for rank in plan.ranks)
        left = min(max(real - reserved, used), capacity)
    return replace(fit, reserved_bytes=reserved, hbm_bytes=max(left, 0))
