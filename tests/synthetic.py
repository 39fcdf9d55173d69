"""Writes the spools of a job far larger than any that can be run in a test."""

import contextlib
import random
from pathlib import Path

from distlog.events import job, measured, sharding
from distlog.events.timing import TimeWindow
from distlog.events.training import Eviction, ShardEviction
from distlog.store import layout
from distlog.store.spool import Spool

DIM, ROW_BYTES, START_US = 128, 516, 1_760_000_000_000_000
KINDS = ("table_wise", "row_wise", "column_wise", "table_row_wise")
KERNELS = ("fused", "fused_uvm_caching", "fused_uvm")
WHERE = {"call": 0, "module": "sparse"}


def _table(index, ranks, row_wise):
    """The first `row_wise` tables span all ranks, and the rest lie on one each."""
    spread = index < row_wise
    count, first = (ranks, 0) if spread else (1, index * 7 % ranks)
    rows = random.Random(index).randint(10_000, 200_000 if spread else 40_000_000)
    named = {"name": f"table_{index}", "module": "sparse"}
    storage = sharding.Storage(hbm_bytes=rows * ROW_BYTES)
    config = sharding.TableConfig(
        **named,
        module_type="EmbeddingBagCollection",
        sharder="EmbeddingBagCollectionSharder",
        rows=rows * count,
        dim=DIM,
        dtype="FP32",
        features=[f"f{index}"],
    )
    shards = sharding.Shards(
        rank=first,
        offsets=[0, 0],
        sizes=[rows, DIM],
        count=count,
        stride=[rows, 0],
        estimate=sharding.Estimate(storage=storage, total_ms=0.5, terms_ms={}),
    )
    placement = sharding.Placement(
        **named, sharding_type=KINDS[spread], compute_kernel="fused", shards=[shards]
    )
    sizes = {"shard_count": count, "storage": storage, "largest_shard": storage}
    options = [
        sharding.Option(
            sharding_type=kind, compute_kernel=kernel, total_ms=1.25, slowest_shard_ms=0.5, **sizes
        )
        for kind in KINDS
        for kernel in KERNELS
    ]
    return config, placement, sharding.Candidates(**named, offered={}, options=options)


def allocation(plan, rank):
    held = [
        measured.AllocatedShard(
            table=placement.name,
            offsets=[(rank - run.rank) * run.sizes[0], 0],
            weight_bytes=run.sizes[0] * DIM * 4,
            optimizer_bytes=run.sizes[0] * 4,
        )
        for placement in plan
        for run in placement.shards
        if run.rank <= rank < run.rank + run.count
    ]
    return measured.Allocation(**WHERE, device_memory_bytes=80 << 30, shards=held)


def plan_events(ranks, tables, row_wise):
    """The planner's, and that of each rank."""
    configs, plan, candidates = zip(
        *(_table(i, ranks, row_wise) for i in range(tables)), strict=True
    )
    topology = sharding.Topology(
        world_size=ranks,
        local_world_size=8,
        compute_device="cuda",
        capacity=[sharding.Storage(hbm_bytes=80 << 30)],
    )
    planner = sharding.PlannerCall(
        planner="EmbeddingShardingPlanner",
        duration_ms=90_000,
        topology=topology,
        batch_size=512,
        tables=configs,
        candidates=candidates,
        plan=plan,
    )
    applied = sharding.Sharding(
        **WHERE,
        route="DistributedModelParallel",
        group=f"0-{ranks - 1}",
        device="cuda",
        sharder=sharding.Component(name="EmbeddingBagCollectionSharder", module="torchrec"),
        tables=configs,
        plan=plan,
    )
    return planner, applied


def write_run(path, *, ranks, tables, lines, row_wise=4, odd_line=None):
    """Each rank logs `lines` lines of its own. `odd_line` is an error's rank and step."""
    layout.create_run(Path(path), layout.Identity.new("large"))
    folder = Path(path, layout.SPOOLS, layout.new_folder())
    planner, applied = plan_events(ranks, tables, row_wise)
    ids = {table.features[0]: 512 for table in applied.tables}
    inputs = measured.Inputs(**WHERE, samples=512, ids=ids)
    start = job.Start(
        launcher="none",
        command=["train.py"],
        cwd=".",
        world_size=ranks,
        versions={},
        environment={},
    )
    for rank in range(ranks):
        draw = random.Random(rank)
        with contextlib.closing(Spool(folder, layout.Writer.new(0, rank), 1 << 30)) as spool:
            for payload in [
                start,
                *[planner] * (rank == 0),
                applied,
                allocation(applied.plan, rank),
            ]:
                spool.emit(payload, us=START_US)
            spool.emit(inputs, 0, START_US)
            for step in range(lines):
                level, text = "INFO", f"rank {rank} step {step} loss {draw.random():.6f}"
                if (rank, step) == odd_line:
                    level, text = "ERROR", "the needle"
                at = START_US + (1 + step) * 1_000_000 + rank
                spool.emit(job.Log(level=level, message=text, source="logging"), step, at)
                if rank < tables and step % 20 == 0:
                    sizes = {"rows": 1000, "logical_rows": 9000, "row_offset": 0}
                    shard = ShardEviction(
                        table=f"table_{rank}", evicted_rows=draw.randrange(30), **sizes
                    )
                    spool.emit(Eviction(method="itep", iteration=step, shards=[shard]), step, at)
            phases = {"forward": lines * draw.gauss(30, 1), "backward": lines * draw.gauss(60, 2)}
            total_ms = sum(phases.values())
            times = TimeWindow(
                number=3,  # it is past the start-up
                end_us=at,
                steps=lines,
                spent_ms=[0, total_ms, 0, 0, 0, 0],
                lengths_ms=[total_ms / lines],
                phases_ms=phases,
            )
            spool.emit(times, lines - 1, at)
            spool.emit(job.Finish(phase="between"), lines - 1, at)
    return Path(path)
