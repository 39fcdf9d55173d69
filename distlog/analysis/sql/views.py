"""The views and their columns, as docs/sql.md describes them. Each also starts with `run`."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import asdict

from distlog.analysis.failures import endings
from distlog.analysis.findings import diagnose
from distlog.analysis.hardware.figures import GPUS
from distlog.analysis.plans import SourcedPlan, all_plans, current_plan
from distlog.analysis.record import Record
from distlog.analysis.summary import summarise
from distlog.analysis.tensors.summaries import tensors
from distlog.analysis.timing import split
from distlog.analysis.timing.checkpoints import transfers
from distlog.analysis.timing.memory import MEMORY
from distlog.analysis.timing.times import TIMES
from distlog.analysis.training.evictions import evictions
from distlog.analysis.training.ids import table_ids
from distlog.analysis.training.metrics import METRICS
from distlog.events.timing import IN_A_STEP
from distlog.merge import levels
from distlog.merge.lines import LOG_KINDS
from distlog.merge.tables import Table

Row = dict[str, Any]


class SqlView(NamedTuple):
    declaration: str
    # A query of `merged`, the runs' Parquet files; a table; or a function that gives a run's rows.
    source: str | Table | Callable[[Record], Iterable[Row]]

    @property
    def columns(self) -> dict[str, str]:
        return dict(column.split() for column in f"run VARCHAR, {self.declaration}".split(","))


def _runs(record: Record) -> Iterator[Row]:
    summary = summarise(record)
    yield asdict(summary) | {
        "command": shlex.join(summary.command),
        "hosts": list(summary.hosts),
        "pipelines": [pipeline["name"] for pipeline in summary.pipelines],
        "itep": any(module["enabled"] for module in summary.itep),
    }


def _workers(record: Record) -> Iterator[Row]:
    for outcome in record.derived(endings.by_attempt):
        hosts = {rank: host for host, ranks in outcome.attempt.hosts.items() for rank in ranks}
        for rank, ending in outcome.ranks.items():
            yield {
                "attempt": outcome.attempt.number,
                "rank": rank,
                "host": hosts.get(rank),
                "exit_code": ending.code,
                "clock_offset_us": round(ending.clock_offset * 1e6),
            }


def _numbered_plans(record: Record) -> Iterator[tuple[Row, SourcedPlan]]:
    current = current_plan(record)
    for number, sourced in enumerate(record.derived(all_plans)):
        yield {"plan": number, "is_current": sourced is current}, sourced


def _plans(record: Record) -> Iterator[Row]:
    for key, (plan, *_) in _numbered_plans(record):
        yield {
            **key,
            **asdict(plan),
            "partitioner": plan.partitioner and plan.partitioner.name,
            "partitioner_settings": plan.partitioner and plan.partitioner.settings,
            "table_count": len(plan.tables),
        }


def _shards(record: Record) -> Iterator[Row]:
    for key, sourced in _numbered_plans(record):
        for table in sourced.plan.tables:
            shared = {**key, **asdict(table), "table_name": table.name, "table_rows": table.rows}
            yield from (shared | asdict(shard) for shard in table.shards)


def _estimates(record: Record) -> Iterator[Row]:
    for key, sourced in _numbered_plans(record):
        if not sourced.call:
            continue
        chosen = {(p.module, p.name, p.sharding_type, p.compute_kernel) for p in sourced.call.plan}
        for table in sourced.call.candidates:
            for option in table.options:
                way = (table.module, table.name, option.sharding_type, option.compute_kernel)
                yield {
                    **key,
                    **asdict(option),
                    **asdict(option.storage),
                    "table_name": table.name,
                    "module": table.module,
                    "chosen": way in chosen and not sourced.call.error,
                }


def _evictions(record: Record) -> Iterator[Row]:
    for table in record.derived(evictions):
        shared = {**asdict(table), "table_name": table.name, "table_rows": table.rows}
        yield from (shared | asdict(one) for one in table.passes)


def _ids(record: Record) -> Iterator[Row]:
    for table in record.derived(table_ids):
        yield asdict(table) | {
            "table_name": table.name,
            "table_rows": table.rows,
            "hot_ids": [id_ for id_, _ in table.hot_ids],
            "hot_shares": [share for _, share in table.hot_ids],
            "cache_rows": [rows for rows, _ in table.miss_rate],
            "miss_rates": [rate for _, rate in table.miss_rate],
            "shard_shares": [shard.share for shard in table.shards],
        }


def _findings(record: Record) -> Iterator[Row]:
    for position, finding in enumerate(diagnose(record)):
        yield {"position": position, **asdict(finding)}


_WHEN = "time TIMESTAMP, attempt INTEGER"
_TABLE = "table_name VARCHAR, module VARCHAR, sharding_type VARCHAR, compute_kernel VARCHAR"

VIEWS = {
    "runs": SqlView(
        """id VARCHAR, name VARCHAR, path VARCHAR, status VARCHAR, started TIMESTAMP,
        duration_seconds DOUBLE, command VARCHAR, world_size INTEGER, hosts VARCHAR[],
        attempts INTEGER, steps BIGINT, events BIGINT, dropped_events BIGINT, complete BOOLEAN,
        missing_ranks INTEGER[], models VARCHAR[], pipelines VARCHAR[], itep BOOLEAN,
        versions JSON""",
        _runs,
    ),
    "workers": SqlView(
        "attempt INTEGER, rank INTEGER, host VARCHAR, exit_code INTEGER, clock_offset_us BIGINT",
        _workers,
    ),
    "events": SqlView(
        f"{_WHEN}, ranks INTEGER[], step BIGINT, kind VARCHAR, data JSON, delays_us BIGINT[]",
        "FROM merged",
    ),
    "logs": SqlView(
        f"""{_WHEN}, ranks INTEGER[], step BIGINT, level VARCHAR, levelno INTEGER, message VARCHAR,
        source VARCHAR, logger VARCHAR, site VARCHAR, traceback VARCHAR, extra JSON,
        delays_us BIGINT[]""",
        f"""SELECT run, time, attempt, ranks, step,
            level_name AS level, levelno, delays_us,
            concat_ws(': ', data ->> 'type', data ->> 'message') AS message,
            coalesce(data ->> 'source', 'exception') AS source, data ->> 'logger' AS logger,
            data ->> 'site' AS site, data ->> 'traceback' AS traceback, data -> 'extra' AS extra
        FROM (
            SELECT * EXCLUDE (level), {levels.NAME_SQL} AS level_name,
                {levels.NUMBER_SQL} AS levelno
            FROM merged WHERE kind IN {LOG_KINDS}
        )""",
    ),
    "plans": SqlView(
        """plan INTEGER, is_current BOOLEAN, attempt INTEGER, applied_by VARCHAR,
        world_size INTEGER, device VARCHAR, batch_size INTEGER, measured_batch_size DOUBLE,
        partitioner VARCHAR, partitioner_settings JSON, estimators VARCHAR[], table_count INTEGER,
        error VARCHAR""",
        _plans,
    ),
    "shards": SqlView(
        f"""plan INTEGER, is_current BOOLEAN, {_TABLE}, table_rows BIGINT, dim INTEGER,
        dtype VARCHAR, features VARCHAR[], optimizer VARCHAR, rank INTEGER, offsets BIGINT[],
        sizes BIGINT[], estimated_bytes BIGINT, estimated_device_bytes BIGINT, estimated_ms DOUBLE,
        estimated_terms_ms JSON, allocated_bytes BIGINT, allocated_device_bytes BIGINT,
        optimizer_bytes BIGINT, itep_bytes BIGINT, lookups DOUBLE""",
        _shards,
    ),
    "estimates": SqlView(
        f"""plan INTEGER, is_current BOOLEAN, {_TABLE}, chosen BOOLEAN, shard_count INTEGER,
        hbm_bytes BIGINT, ddr_bytes BIGINT, ssd_bytes BIGINT, total_ms DOUBLE,
        slowest_shard_ms DOUBLE""",
        _estimates,
    ),
    "evictions": SqlView(
        """attempt INTEGER, step BIGINT, iteration BIGINT, table_name VARCHAR, method VARCHAR,
        table_rows BIGINT, logical_rows BIGINT, evicted_rows BIGINT, evicted_share DOUBLE,
        occupancy DOUBLE, unmapped_share DOUBLE""",
        _evictions,
    ),
    "ids": SqlView(
        """table_name VARCHAR, module VARCHAR, table_rows BIGINT, batches BIGINT, lookups BIGINT,
        distinct_ids BIGINT, new_id_share DOUBLE, rows_for_99_percent BIGINT, hot_ids BIGINT[],
        hot_shares DOUBLE[], cache_rows BIGINT[], miss_rates DOUBLE[], shard_shares DOUBLE[]""",
        _ids,
    ),
    "steps": SqlView(
        f"""{_WHEN}, rank INTEGER, step BIGINT, step_count BIGINT, total_ms DOUBLE, mean_ms DOUBLE,
        max_ms DOUBLE, phases_ms JSON""",
        # Formats 1 and 2 have `job.steps`, and no phases in their `job.time`.
        f"""SELECT run, make_timestamp(us + unnest(delays_us)) AS time, attempt,
            unnest(ranks) AS rank, step, step_count, total_ms, total_ms / step_count AS mean_ms,
            coalesce(max_ms, total_ms) AS max_ms, phases_ms
        FROM (
            SELECT *, data -> 'phases_ms' AS phases_ms,
                TRY_CAST(coalesce(data ->> 'count', data ->> 'steps') AS BIGINT) AS step_count,
                coalesce(
                    TRY_CAST(data ->> 'total_ms' AS DOUBLE),
                    round(list_sum(TRY_CAST(data ->> '$.phases_ms.*' AS DOUBLE[])), 3)
                ) AS total_ms,
                coalesce(TRY_CAST(data ->> 'max_ms' AS DOUBLE), greatest(
                    list_max(TRY_CAST(data -> 'lengths_ms' AS DOUBLE[])),  -- these are quantiles
                    round(TRY_CAST(data ->> 'longest_ms' AS DOUBLE) - list_sum(
                        TRY_CAST(data -> 'spent_ms' AS DOUBLE[])[{len(IN_A_STEP) + 1}:]
                    ), 3)
                )) AS max_ms
            FROM merged WHERE kind IN ('job.time', 'job.steps')
        ) WHERE step_count > 0 AND total_ms IS NOT NULL""",
    ),
    "metrics": SqlView(
        f"""{_WHEN}, rank INTEGER, name VARCHAR, source VARCHAR, first_step BIGINT, step BIGINT,
        count BIGINT, value DOUBLE, min DOUBLE, max DOUBLE""",
        METRICS,
    ),
    "times": SqlView(
        f"""{_WHEN}, rank INTEGER, step BIGINT, step_count BIGINT, samples BIGINT, clock VARCHAR,
        median_step_ms DOUBLE, {", ".join(f"{name}_ms DOUBLE" for name in split.SHOWN_PARTS)}""",
        TIMES,
    ),
    "memory": SqlView(
        f"""{_WHEN}, rank INTEGER, step BIGINT, host_bytes BIGINT, workers_bytes BIGINT,
        available_bytes BIGINT, limit_bytes BIGINT, limited_by VARCHAR, cuda_allocated_bytes BIGINT,
        cuda_reserved_bytes BIGINT, cuda_limit_bytes BIGINT""",
        MEMORY,
    ),
    "gpus": SqlView(
        f"""{_WHEN}, rank INTEGER, gpu INTEGER, step BIGINT, utilization_percent INTEGER,
        celsius INTEGER, watts INTEGER, clock_mhz INTEGER, used_bytes BIGINT, slowed_by INTEGER""",
        GPUS,
    ),
    "checkpoints": SqlView(
        f"""{_WHEN}, rank INTEGER, step BIGINT, op VARCHAR, function VARCHAR, path VARCHAR,
        is_state BOOLEAN, size_bytes BIGINT, duration_ms DOUBLE, error VARCHAR""",
        lambda record: map(asdict, record.derived(transfers)),
    ),
    "tensors": SqlView(
        """attempt INTEGER, step BIGINT, rank INTEGER, module VARCHAR, name VARCHAR, call INTEGER,
        gradient BOOLEAN, shape BIGINT[], dtype VARCHAR, min DOUBLE, max DOUBLE, mean DOUBLE,
        std DOUBLE, zeros BIGINT, nans BIGINT, infinities BIGINT""",
        lambda record: map(asdict, tensors(record)),
    ),
    "findings": SqlView(
        """position INTEGER, code VARCHAR, severity VARCHAR, attempt INTEGER, ranks INTEGER[],
        tables VARCHAR[], step BIGINT, summary VARCHAR, evidence VARCHAR[], advice VARCHAR""",
        _findings,
    ),
}
