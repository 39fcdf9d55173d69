"""Says how much of a step the tables take, and how long the step would take under another plan.

The ranks meet in each all-to-all, so a step waits for the rank with the slowest lookups. That rank
is the last to arrive and waits least, so the least time of any rank is the all-to-all's own.
"""

import math
import statistics
from typing import NamedTuple

from distlog.analysis.plans.shapes import Plan, SourcedPlan, total
from distlog.analysis.plans.work import exchanged, load_of, samples_a_rank
from distlog.analysis.wording import number
from distlog.events.lookup_times import EXCHANGES

# A smaller gain is within the noise between two runs, and is not worth a change of the plan.
_WORTH_SHARE_OF_STEP, _WORTH_MS = 0.05, 1.0
_NORMAL = statistics.NormalDist()
_MOST_DEVIATIONS = 5  # the slowest of a million ranks is within so many standard deviations


class StepCost(NamedTuple):
    step_ms: float
    lookup_ms: float  # of the slowest rank, with the backward pass and the fused optimizer
    id_exchange_ms: float
    embedding_exchange_ms: float  # forward and backward

    @property
    def exchange_ms(self) -> float:
        return self.id_exchange_ms + self.embedding_exchange_ms

    def is_worth(self, gain_ms: float) -> bool:
        return gain_ms >= max(self.step_ms * _WORTH_SHARE_OF_STEP, _WORTH_MS)

    @property
    def verdict(self) -> str:
        """Says why a better balance gains the step little."""
        if self.lookup_ms + self.exchange_ms < self.step_ms / 2:
            return "Sharding is not the bottleneck"
        return "The balance of lookups is not the bottleneck"

    @property
    def text(self) -> str:
        def part(ms: float) -> str:
            return f"{number(ms)} ms ({ms / self.step_ms:.0%})"

        return (
            f"Of a step's {number(self.step_ms)} ms, the slowest rank's lookups take"
            f" {part(self.lookup_ms)} and the all-to-alls {part(self.exchange_ms)}."
        )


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
    if not (slowest_ms and _is_timed(plan) and (whole_ms := step_ms(plan))):
        return None
    # The parts are medians of different steps, and in a noisy job they can exceed the whole.
    lookup_ms = min(slowest_ms, whole_ms)
    ids_ms, forward_ms, backward_ms = (_own_exchange_ms(plan, term) for term in EXCHANGES)
    scale = min((whole_ms - lookup_ms) / (ids_ms + forward_ms + backward_ms or 1), 1)
    return StepCost(whole_ms, lookup_ms, ids_ms * scale, (forward_ms + backward_ms) * scale)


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
    if not (now and _is_timed(new.plan) and _job(new.plan) == _job(recorded.plan)):
        return None
    before, after = exchanged(recorded), exchanged(new)
    # One run cannot tell an all-to-all's latency from its bytes' time, so each is given half.
    by_calls = after.calls / (before.calls or 1)
    slowest_ms = [
        _slowest_ms(one.plan, recorded.plan.lookup_spread or 0) for one in (recorded, new)
    ]
    parts = (
        now.lookup_ms * slowest_ms[1] / slowest_ms[0],
        now.id_exchange_ms * (after.ids / (before.ids or 1) + by_calls) / 2,
        now.embedding_exchange_ms * (after.values / (before.values or 1) + by_calls) / 2,
    )
    return StepCost(now.step_ms - now.lookup_ms - now.exchange_ms + sum(parts), *parts)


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
