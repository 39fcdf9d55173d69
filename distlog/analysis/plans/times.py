"""Puts the measured times of kernels and all-to-alls into a plan, and apportions them to shards."""

import collections

import msgspec

from distlog.analysis.plans.shapes import Shard, SourcedPlan, Table, Timing
from distlog.analysis.plans.work import load_of
from distlog.analysis.record import Record
from distlog.analysis.timing.times import TIMES
from distlog.events.lookup_times import BACKWARD, FORWARD, Kernels, LookupTimes
from distlog.events.timing import Loader
from distlog.merge import tables

LOOKUP_TIMES = tables.Table(
    "lookup_times",
    (LookupTimes,),
    f"""WITH steps AS MATERIALIZED (
        SELECT attempt, unnest(ranks) AS rank, step, from_json(data, '{{"call": "BIGINT",
            "kernels_ms": [["DOUBLE"]], "exchanges_ms": "JSON"}}') AS e
        FROM events WHERE step IS NOT NULL
    )
    SELECT attempt, rank, step, e.call, k[1] AS kernel, unnest(['{FORWARD}', '{BACKWARD}']) AS term,
        unnest([k[2], k[3]]) AS ms
    FROM (SELECT *, unnest(e.kernels_ms) AS k FROM steps)
    UNION ALL SELECT attempt, rank, step, e.call, NULL, unnest(json_keys(e.exchanges_ms)),
        unnest(e.exchanges_ms ->> '$.*')::DOUBLE FROM steps""",
)
_Terms = dict[str, float]  # ms, by the planner's name for the term
_QUARTILES_APART = 1.349  # standard deviations


class _Medians(msgspec.Struct):
    # These are by rank and kernel. The all-to-alls have no kernel.
    ms: dict[tuple[int, int | None], _Terms] = {}
    lookup_ms: float = 0  # the sum for all kernels
    deviation_ms: float = 0  # likewise
    steps: int = 0


def add(record: Record, sourced: SourcedPlan) -> dict[int, _Terms]:
    """Sets each shard's `lookup_ms`, and returns each rank's measured terms."""
    plan = sourced.plan
    by_call = record.derived(_medians).get(plan.attempt, {})
    # A rank names its latest sharding call, which may have been for a second model.
    own_call = max(part.call for part in sourced.applied)
    if not (calls := [call for call in by_call if call >= own_call]):
        return {}
    measured = by_call[min(calls)]
    medians = measured.ms
    terms = {rank: dict(ms) for (rank, kernel), ms in medians.items() if kernel is None}
    shards: dict[tuple[str, str, int], list[tuple[Table, Shard]]] = collections.defaultdict(list)
    for table in plan.tables:
        for shard in table.shards:
            shards[table.module, table.name, shard.rank].append((table, shard))
    parts = {(part.call, part.module) for part in sourced.applied}
    is_timed = False
    for event in record.typed(Kernels, plan.attempt):
        if (event.data.call, event.data.module) not in parts:
            continue
        for number, names in enumerate(event.data.tables, event.data.first):
            for rank in event.ranks:
                held = [
                    pair for name in set(names) for pair in shards[event.data.module, name, rank]
                ]
                if held and (ms := medians.get((rank, number))):
                    _apportion(sourced, held, sum(ms.values()))
                    of_rank, is_timed = terms.setdefault(rank, {}), True
                    of_rank |= {term: of_rank.get(term, 0) + ms[term] for term in ms}
    if not (is_timed and measured.lookup_ms):
        return {}
    cpu_wait_share, data_wait_share, own_step_ms = _waits(record, plan.attempt)
    has_workers = any(loader.data.workers for loader in record.typed(Loader, plan.attempt))
    plan.timing = Timing(
        steps=measured.steps,
        spread=measured.deviation_ms / measured.lookup_ms,
        cpu_wait_share=cpu_wait_share,
        loader_wait_share=data_wait_share if has_workers else 0,
        own_step_ms=own_step_ms,
        is_only_plan=len(by_call) == 1,
    )
    return terms


def _waits(record: Record, attempt: int) -> tuple[float, float, float]:
    """Returns the largest shares of waiting for a CPU and for data, and the least own step."""
    query = f"""SELECT max(for_cpu), max(for_data), min(step_ms * (1 - for_cpu)) FROM (
        SELECT sum(cpu_wait_ms) / sum(stepping_ms) AS for_cpu,
            sum(data_ms) / sum(stepping_ms) AS for_data, sum(stepping_ms) / sum(steps) AS step_ms
        FROM times WHERE attempt = {attempt} AND is_steady GROUP BY rank
        HAVING sum(stepping_ms) > 0 AND sum(steps) > 0) HAVING count(*) > 0"""
    return next(iter(record.select(TIMES, query)), (0, 0, 0))


def _apportion(sourced: SourcedPlan, held: list[tuple[Table, Shard]], ms: float) -> None:
    """A kernel is timed as a whole, so its shards divide its time by their work."""
    works = [load_of(sourced, table, shard).work for table, shard in held]
    whole, is_shared = sum(works), len({table.name for table, _ in held}) > 1
    for (table, shard), work in zip(held, works, strict=True):
        shard.lookup_ms = (shard.lookup_ms or 0) + ms * (work / whole if whole else 1 / len(held))
        table.is_apportioned |= is_shared


def _medians(record: Record) -> dict[int, dict[int, _Medians]]:
    """Returns the median step's times, by attempt and call.

    Samples thin out as a run goes on, so each weighs as much as the steps that are nearest to it.
    """
    series = "attempt, call, rank, kernel, term"
    quartiles = ", ".join(f"min(ms) FILTER (4 * reached >= {n} * whole)" for n in (1, 2, 3))
    query = f"""SELECT {series}, count(*), {quartiles} FROM (
        SELECT *, sum(weight) OVER (PARTITION BY {series} ORDER BY ms) AS reached,
            sum(weight) OVER (PARTITION BY {series}) AS whole
        FROM (
            SELECT *, greatest(coalesce(lead(step) OVER in_order, step + 1)::DOUBLE
                - coalesce(lag(step) OVER in_order, step - 1), 1) AS weight
            FROM lookup_times WHERE isfinite(ms) AND ms >= 0
            WINDOW in_order AS (PARTITION BY {series} ORDER BY step)
        )
    ) GROUP BY {series} ORDER BY {series}"""
    found: dict[int, dict[int, _Medians]] = {}
    rows = record.select(LOOKUP_TIMES, query)
    for attempt, call, rank, kernel, term, steps, low, ms, high in rows:
        medians = found.setdefault(attempt, {}).setdefault(call, _Medians())
        medians.ms.setdefault((rank, kernel), {})[term] = ms
        if kernel is not None:
            medians.steps = max(medians.steps, steps)
            medians.lookup_ms += ms
            medians.deviation_ms += (high - low) / _QUARTILES_APART
    return found
