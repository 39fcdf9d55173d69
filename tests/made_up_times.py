"""Made-up jobs whose steps take given times: a real Timeline, on a clock that the test moves."""

import threading
from unittest import mock

from made_up import MadeUp

from distlog.events.timing import (
    COLLECTING,
    PARTS,
    PRUNING,
    STARTING_WORKERS,
    MemoryPoint,
    MemorySeries,
    Sampled,
)
from distlog.recording import timeline
from distlog.recording.hot import core as cores
from distlog.recording.steps import BY_MODEL, StepCounter
from distlog.store.progress import FORWARD

MIB, GIB = 1 << 20, 1 << 30


def timed(spend, steps=200, ranks=2, made=None, batch=lambda step: 16, startup_ms=1000):
    """`spend(step, rank)` gives ms by part. Each part's line is `train.py:1 in PART`.

    It may also give `forward`, which is compute, and the number of `input_values`. `cpu_wait`,
    `workers_cpu_wait` and the causes of pauses say how much of the parts' time was that.
    """
    made = made or MadeUp(ranks)
    began = made.us / 1e6
    for rank in made.ranks:
        made.us = round(_run(made, rank, began, spend, steps, batch, startup_ms) * 1e6)
    return made


def _run(made, rank, began, spend, steps, batch, startup_ms):
    now, cpu_wait = began, 0

    def emit(event, step):
        made.spool(rank).emit(event, step, round(now * 1e6))

    def clock():
        return now

    with (
        mock.patch.object(cores, "perf_counter", clock),
        mock.patch.object(timeline, "perf_counter", clock),
        mock.patch.object(timeline, "time", mock.Mock(time=clock)),
    ):
        core = cores.Core(threading.get_ident(), 0)
        line = timeline.Timeline(core, emit)
        counter = StepCounter(core, line)
        line.delays.read_cpu_wait = lambda: cpu_wait
        now += startup_ms / 1000
        for step in range(steps):
            counter.begin(BY_MODEL, FORWARD)
            line.samples += batch(step)
            spent = dict(spend(step, rank))
            cpu_wait += spent.pop("cpu_wait", 0) / 1000
            line.tally.workers_cpu_wait += spent.pop("workers_cpu_wait", 0) / 1000
            line.input_values = spent.pop("input_values", 0)
            for cause in spent.keys() & {COLLECTING, PRUNING, STARTING_WORKERS}:
                line.delays.add_pause(cause, spent.pop(cause) / 1000)
            if "forward" in spent:
                line.compute(True)
                now += spent.pop("forward") / 1000
                line.compute(False)
            for name, ms in spent.items():
                part = PARTS.index(name)
                outer = core.enter_wait(0, False) if name == "communication" else core.enter(part)
                now += ms / 1000
                line.add_look(Sampled(part, part, f"train.py:1 in {name}", 1, ms))
                core.leave(outer)
        counter.flush()
    return now


def with_memory(size_at, made=None, points=100, seconds=1.0, field="host_bytes", left=20 * GIB):
    """`size_at(place, rank)` gives MiB. A point is taken at every tenth step."""
    made = made or MadeUp()
    empty = MemoryPoint(0, 0, GIB, 0, left, None, None)
    for rank in made.ranks:
        own = [
            empty._replace(us=made.us + round(place * seconds * 1e6), step=place * 10)._replace(
                **{field: GIB + round(size_at(place, rank) * MIB)}
            )
            for place in range(points)
        ]
        limits = {"limit_bytes": 64 * GIB, "limited_by": "cgroup", "cuda_limit_bytes": 80 * GIB}
        made.add(MemorySeries(points=own, **limits), ranks=[rank])
    return made
