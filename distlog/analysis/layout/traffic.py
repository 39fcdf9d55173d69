"""What each axis costs a rank in a step: the time that it waits, and the bytes of its calls."""

import collections
import math
import re
import statistics

import msgspec

from distlog.analysis.collectives import reading
from distlog.analysis.collectives.ledgers import GroupCalls, Ledgers
from distlog.analysis.collectives.rank_calls import Call
from distlog.analysis.layout import axes
from distlog.analysis.record import Record
from distlog.analysis.timing import stretches
from distlog.events.layout import PIPELINE
from distlog.events.setup import TRAINED, Replica
from distlog.events.timing import TimeWindow
from distlog.merge.tables import Table

OTHER = "other"  # stands for the groups that span several axes
_MEASURED_RANKS = 64  # the ranks of one stage send alike, so a large job needs only a sample
_SETUP_STEPS = 2  # DDP rebuilds its buckets in the second
GROUP_WAITS = Table(
    "group_waits",
    (TimeWindow,),
    """SELECT attempt, unnest(ranks) AS rank, w[1]::BIGINT AS step, w[3]::DOUBLE AS step_ms,
        json_keys(w[4]) AS groups, (w[4] ->> '$.*')::DOUBLE[] AS waits_ms
    FROM (SELECT *, unnest(from_json(data, '{"waits": [["JSON"]]}').waits) AS w FROM events)""",
)


class AxisCost(msgspec.Struct, kw_only=True):
    """Holds the mean of the ranks."""

    axis: str
    size: int | None
    waited_ms_per_step: float
    share_of_step: float
    bytes_per_step: int | None


def costs(record: Record, attempt: int) -> list[AxisCost]:
    layout = record.derived(axes.by_attempt)[attempt]
    ledgers = record.derived(reading.ledgers_of).get(attempt)
    if not (ledgers and layout.sizes):
        return []
    named = [(layout.axis_of(group.ranks) or OTHER, group) for group in ledgers.groups]
    named = [(axis, group) for axis, group in named if not group.is_creation]
    step_ms, waited_ms = _waits(record, attempt, named)
    sent = _bytes_a_step(record, attempt, ledgers, named)
    return [
        AxisCost(
            axis=axis,
            size=layout.sizes.get(axis),
            waited_ms_per_step=waited_ms[axis],
            share_of_step=waited_ms[axis] / step_ms,
            bytes_per_step=sent.get(axis),
        )
        for axis in [*layout.sizes, OTHER]
        if step_ms and (layout.size(axis) > 1 or waited_ms[axis])
    ]


def bubble(found: list[AxisCost]) -> float | None:
    """Returns the share of a step in which the mean stage waits for its neighbours."""
    return next((cost.share_of_step for cost in found if cost.axis == PIPELINE), None)


def _waits(
    record: Record, attempt: int, named: list[tuple[str, GroupCalls]]
) -> tuple[float, dict[str, float]]:
    """Returns the length of the mean timed step, and its waits by axis."""
    waited_ms = collections.defaultdict[str, float](float)
    timed = f"""FROM group_waits WHERE attempt = {attempt}
        AND step NOT IN (SELECT unnest('{stretches.paused_steps(record, attempt)}'::BIGINT[]))"""
    totals = record.select(GROUP_WAITS, f"SELECT count(*), avg(step_ms) {timed}")
    steps, step_ms = next(totals, (0, 0))
    axis_by_number = {
        (rank, str(number)): axis for axis, group in named for rank, number in group.numbers.items()
    }
    query = f"""SELECT rank, number, sum(ms) FROM (
        SELECT rank, unnest(groups) AS number, unnest(waits_ms) AS ms {timed}) GROUP BY ALL"""
    for rank, number, ms in record.select(GROUP_WAITS, query):
        waited_ms[axis_by_number.get((rank, number), OTHER)] += (ms or 0) / steps
    return step_ms or 0, waited_ms


def _bytes_a_step(
    record: Record, attempt: int, ledgers: Ledgers, named: list[tuple[str, GroupCalls]]
) -> dict[str, int]:
    """Leaves out an axis where the size of one of its calls is not known."""
    replicas = [event.data for event in record.typed(Replica, attempt)]
    ranks, by_axis = sorted(ledgers.stored), collections.defaultdict(list)
    for rank in ranks[:: len(ranks) // _MEASURED_RANKS + 1]:
        held = [(axis, group) for axis, group in named if rank in group.calls]
        seen = {call.step or 0 for _, group in held for call in group.calls[rank].values()}
        # The oldest step is cut short, a job's first two set things up, and the last has its end.
        skipped = _SETUP_STEPS if ledgers.stored[rank].is_whole else 1
        if not (steps := range(min(seen, default=0) + skipped, ledgers.steps[rank])):
            continue
        totals = collections.defaultdict[str, float](float)
        for axis, group in held:
            calls = [call for call in group.calls[rank].values() if call.step in steps]
            totals[axis] += _bytes_of(calls, [r for r in replicas if r.ranks == group.event.ranks])
        for axis, total in totals.items():
            by_axis[axis].append(total / len(steps))
    means = {axis: statistics.fmean(totals) for axis, totals in by_axis.items()}
    return {axis: round(mean) for axis, mean in means.items() if not math.isnan(mean)}


def _bytes_of(calls: list[Call], replicas: list[Replica]) -> float:
    """Returns NaN if a size is not known."""
    total, reductions = 0.0, set()
    for call in calls:
        if call.made.issuer and call.made.op == "all_reduce":
            reductions.add(call.time)  # DDP's buckets of one backward pass share their time
        elif call.is_inferred and call.made.op != "broadcast":  # DDP's buffers are next to nothing
            return math.nan
        elif call.values > 0 and "recv" not in call.op:
            total += call.values * _item_bytes(call.made.dtype)
    if not reductions:
        return total
    if len(replicas) != 1:
        return math.nan
    trained = [weight for weight in replicas[0].weights if weight.role == TRAINED]
    return total + len(reductions) * sum(math.prod(w.shape) * _item_bytes(w.dtype) for w in trained)


def _item_bytes(dtype: str | None) -> float:
    bits = re.search(r"\d+", dtype or "")
    return int(bits[0]) / 8 if bits else 1
