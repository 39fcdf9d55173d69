"""`distlog.gather()` of 10,000 events a rank on 4 gloo ranks."""

import random
import statistics
import time

import torch.distributed as dist

import distlog
from benchmarks import spools
from benchmarks.measuring import report, seconds

EVENTS, ROUNDS = 10_000, 5


def with_gather_object(events):
    everyones = [None] * 4 if dist.get_rank() == 0 else None
    dist.gather_object(events, everyones)
    return everyones and spools.fold(dict(enumerate(everyones)))


def with_distlog(merged):
    run = distlog.gather()
    return run and merged and run.events("none")


def job(rank):
    draw, events = random.Random(rank), []
    for seq in range(EVENTS):
        loss = draw.random() if seq % 10 >= 6 else 0.5
        data = {"index": seq, "loss": loss, "table": "t_user", "rows": 100_000, "phase": "train"}
        distlog.event("batch", **data)
        events.append(
            {"seq": seq, "us": time.time_ns(), "kind": "batch", "step": None, "data": data}
        )
    times = {}
    for name, function, argument in (
        ("gather", with_distlog, False),
        ("read", with_distlog, True),
        ("theirs", with_gather_object, events),
    ):
        dist.barrier()
        times[name] = seconds(function, argument)
    distlog.event("times", **times)


results = [distlog.testing.run_ranks(job, 4).events("times", rank=0)[0].data for _ in range(ROUNDS)]
gather, read, theirs = (
    statistics.median(r[key] for r in results) for key in ("gather", "read", "theirs")
)
report(
    "gather() / gather_object and fold",
    gather / theirs,
    at_most=1,
    detail=f"{gather * 1000:.0f} ms",
)
report(
    "  with the merge at its first read",
    (gather + read) / theirs,
    at_most=1,
    detail=f"{read * 1000:.0f} ms more",
)
