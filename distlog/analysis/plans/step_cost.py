"""Says how much of a step the tables take, and how long the step would take under another plan.

The ranks meet in each all-to-all, so a step waits for the rank with the slowest lookups. That rank
is the last to arrive and waits least, so the least time of any rank is the all-to-all's own.
"""

import math
import statistics
from typing import NamedTuple

from distlog.analysis.plans.shapes import Plan, SourcedPlan, Timing, total
from distlog.analysis.plans.work import exchanged, load_of, samples_a_rank
from distlog.analysis.wording import count, number
from distlog.events.lookup_times import EXCHANGES

# A smaller gain is within the noise between two runs, and is not worth a change of the plan.
_WORTH_SHARE_OF_STEP, _WORTH_MS = 0.05, 1.0
# These are shares of a rank's time in which it waited for a CPU. A job's own threads can cause the
# first. From the second on, the step's time says more about the host than about the job.
_NOTABLE_CPU_WAIT, _BUSY_HOST = 0.1, 0.3
_NOTABLE_LOADER_WAIT = 0.1  # of the step; taking a batch that is ready costs less
_INPUT_BOUND = 0.25  # of the step, as for the finding of that name
_LEAST_STEPS = 5  # the median of fewer may be a step that still warms up
_NORMAL = statistics.NormalDist()
_MOST_DEVIATIONS = 5  # the slowest of a million ranks is within so many standard deviations


class StepCost(NamedTuple):
    step_ms: float
    lookup_ms: float  # of the slowest rank, with the backward pass and the fused optimizer
    id_exchange_ms: float
    embedding_exchange_ms: float  # forward and backward
    timing: Timing

    @property
    def exchange_ms(self) -> float:
        return self.id_exchange_ms + self.embedding_exchange_ms

    @property
    def is_input_bound(self) -> bool:
        return self.timing.loader_wait_share >= _INPUT_BOUND

    def is_worth(self, gain_ms: float) -> bool:
        """Tells whether the step would clearly be shorter if the tables took so much less."""
        least_ms = max(self.step_ms * _WORTH_SHARE_OF_STEP, _WORTH_MS)
        return gain_ms >= least_ms and not self.is_input_bound

    @property
    def verdict(self) -> str:
        """Says why a better balance gains the step little."""
        if self.is_input_bound:
            return "The DataLoader is the bottleneck"
        if self.lookup_ms + self.exchange_ms < self.step_ms / 2:
            return "Sharding is not the bottleneck"
        return "The balance of lookups is not the bottleneck"

    @property
    def text(self) -> str:
        def part(ms: float) -> str:
            return f"{number(ms)} ms ({ms / self.step_ms:.0%})"

        text = (
            f"In a {number(self.step_ms)} ms step, the slowest rank's lookups take"
            f" {part(self.lookup_ms)} and the all-to-alls {part(self.exchange_ms)}."
        )
        if self.timing.cpu_wait_share >= _NOTABLE_CPU_WAIT:
            text += f" In that run {_cpu_wait_text(self.timing)}, so an idle host may be faster."
        return text


def _cpu_wait_text(timing: Timing) -> str:
    return f"a rank waited for a CPU for {timing.cpu_wait_share:.0%} of its time"


def doubt(plan: Plan) -> str | None:
    """Says why this run's step is no basis for a prediction, nor a test of one."""
    if not (timing := plan.timing):
        return None
    if timing.cpu_wait_share >= _BUSY_HOST:
        return f"the host was busy, and {_cpu_wait_text(timing)}"
    if timing.loader_wait_share >= _NOTABLE_LOADER_WAIT:
        share = f"{timing.loader_wait_share:.0%} of the step"
        return f"a rank waited for its DataLoader's workers for {share}, and would wait longer"
    if not timing.is_only_plan:
        return "the job trained under more than one plan"
    if timing.steps < _LEAST_STEPS:
        return f"the lookups were timed in only {count(timing.steps, 'step')}"
    return None


def step_ms(plan: Plan) -> float | None:
    medians = [rank.step_ms for rank in plan.ranks if rank.step_ms]
    return statistics.median(medians) if medians else None


def _own_exchange_ms(plan: Plan, term: str) -> float:
    times = (rank.measured_terms_ms.get(term) for rank in plan.ranks)
    return min((ms for ms in times if ms is not None), default=0)


def _is_timed(plan: Plan) -> bool:
    shards = (shard for table in plan.tables for shard in table.shards)
    return all(shard.lookup_ms is not None for shard in shards if shard.lookups)


def step_cost(plan: Plan) -> StepCost | None:
    """Returns None unless the steps and all the shards that serve ids were timed."""
    slowest_ms = max((rank.lookup_ms or 0 for rank in plan.ranks), default=0)
    if not (plan.timing and slowest_ms and _is_timed(plan) and (whole_ms := step_ms(plan))):
        return None
    # The parts are medians of different steps, and in a noisy job they can exceed the whole.
    lookup_ms = min(slowest_ms, whole_ms)
    ids_ms, forward_ms, backward_ms = (_own_exchange_ms(plan, term) for term in EXCHANGES)
    scale = min((whole_ms - lookup_ms) / (ids_ms + forward_ms + backward_ms or 1), 1)
    embeddings_ms = (forward_ms + backward_ms) * scale
    return StepCost(whole_ms, lookup_ms, ids_ms * scale, embeddings_ms, plan.timing)


def unhindered_cost(plan: Plan) -> StepCost | None:
    """Judges a busy host's step by what the slowest rank itself did in it.

    That leaves out its waits for a CPU, and its all-to-alls, in which it waits for its peers' CPUs.
    """
    cost = step_cost(plan)
    if not (cost and plan.device == "cpu" and cost.timing.cpu_wait_share >= _BUSY_HOST):
        return cost
    slowest = max(plan.ranks, key=lambda rank: rank.lookup_ms or 0)
    exchange_ms = sum(slowest.measured_terms_ms.get(term, 0) for term in EXCHANGES)
    own_ms = min(cost.timing.own_step_ms - exchange_ms, cost.step_ms)
    return StepCost(max(own_ms, cost.lookup_ms), cost.lookup_ms, 0, 0, cost.timing)


def add_expected_lookup_ms(new: SourcedPlan, recorded: SourcedPlan) -> None:
    """A table's work costs what it was measured to cost, unless it gets another kind of kernel."""
    if new.plan.device != recorded.plan.device:
        return
    measured = {table.key: table for table in recorded.plan.tables}
    for table in new.plan.tables:
        old = measured.get(table.key) or measured.get(("", table.name))
        if not old or old.compute_kernel != table.compute_kernel:
            continue
        old_ms = total(old.shards, "lookup_ms")
        old_work = sum(load_of(recorded, old, shard).work for shard in old.shards)
        if old_ms is not None and old_work:
            table.is_apportioned = True
            for shard in table.shards:
                shard.lookup_ms = old_ms * load_of(new, table, shard).work / old_work


def expected_cost(new: SourcedPlan, recorded: SourcedPlan) -> StepCost | None:
    """Changes the measured step by what the tables would cost. The rest of it stays as it was."""
    now = step_cost(recorded.plan)
    if not now or doubt(recorded.plan):
        return None
    if not (_is_timed(new.plan) and _job(new.plan) == _job(recorded.plan)):
        return None
    before, after = exchanged(recorded), exchanged(new)
    # One run cannot tell an all-to-all's latency from its bytes' time, so each is given half.
    by_calls = after.calls / (before.calls or 1)
    slowest_ms = [_slowest_ms(one.plan, now.timing.spread) for one in (recorded, new)]
    parts = (
        now.lookup_ms * slowest_ms[1] / slowest_ms[0],
        now.id_exchange_ms * (after.ids / (before.ids or 1) + by_calls) / 2,
        now.embedding_exchange_ms * (after.values / (before.values or 1) + by_calls) / 2,
    )
    return StepCost(now.step_ms - now.lookup_ms - now.exchange_ms + sum(parts), *parts, now.timing)


def _slowest_ms(plan: Plan, spread: float) -> float:
    """Returns the median of the slowest rank's time, where each rank's varies by `spread`.

    Of several level ranks one is always having a slow step, so that is more than any one's median.
    """
    medians = [rank.lookup_ms for rank in plan.ranks if rank.lookup_ms]
    low = max(medians, default=0)
    high = low * (1 + _MOST_DEVIATIONS * spread)
    while high - low > low / 1000:
        ms = (low + high) / 2
        all_are_done = math.prod(_NORMAL.cdf((ms / median - 1) / spread) for median in medians)
        low, high = (ms, high) if all_are_done < 0.5 else (low, ms)
    return low


def _job(plan: Plan) -> object:
    """The rest of a step is known only for the ranks, batches and tables that were measured."""
    shapes = sorted((table.name, table.rows, table.dim) for table in plan.tables)
    return plan.world_size, plan.device, round(samples_a_rank(plan)), shapes, plan.error
