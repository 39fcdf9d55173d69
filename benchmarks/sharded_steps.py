"""The host's time for default recording in a step of FSDP2 with 100 collectives, on fake GPUs."""

import multiprocessing
import os
import statistics
import time

import fake_gpu
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state

import distlog
from benchmarks import wrapped
from benchmarks.measuring import report
from distlog.integrations.torch import device_time
from distlog.recording import recorder, schedule

# A block is gathered twice and reduced once, and the loss's all_reduce is the hundredth call.
BLOCKS, RANKS = 33, 2
STEP_SECONDS = 0.1  # that the target is a share of; here the host sets the pace
EARLY_STEPS, STEPS = 32, 24  # the early ones are all sampled, and are left out
TIMED_SHARE = 8 / 512 + 4 / 300  # of a long job's steps: its bursts, and four in 30 s
COLLECTIVES = (
    "_allgather_base all_gather_single _reduce_scatter_base reduce_scatter_single allreduce"
)


TARGETS = [
    *((dist.ProcessGroup, name) for name in COLLECTIVES.split()),
    (_fsdp_state.FSDPState, "_lazy_init"),
    (_fsdp_param_group, "foreach_reduce"),
]
OF_EVENTS = [(torch.cuda.Event, "record"), (torch.cuda.Event, "wait")]


def add_clocks_around_events(is_recorded):
    """distlog swaps two forms of these methods, and each form gets its clock."""
    if not is_recorded:
        wrapped.add_clocks(1, OF_EVENTS)
    for place, (cls, name, *forms) in enumerate(device_time._methods):
        plain, seen = (wrapped.clock(1, form, name) for form in forms)
        device_time._methods[place] = cls, name, plain, seen
        setattr(cls, name, plain)


def train(rank, is_recorded, results):
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    wrapped.add_inner_clocks([*TARGETS, *OF_EVENTS])
    if is_recorded:
        distlog.init()
        schedule.is_timed = lambda count, *rest: count % 8 >= 4
        schedule.next_burst = lambda count: count - count % 8 + 4
    torch.cuda.set_device(rank)
    store = dist.FileStore(f"{is_recorded}.store", RANKS)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="cuda") for _ in range(BLOCKS)))
    for module in (*model, model):
        fully_shard(module)
    wrapped.add_clocks(-1, [(type(model), "__call__")])
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(8, 64, device="cuda")
    wrapped.find_watchdog()
    steps = []
    for step in range(STEPS + (EARLY_STEPS if is_recorded else 2)):
        if step == 1:  # distlog finds the root model in its first call
            wrapped.add_outer_clocks([*TARGETS, (type(model), "__call__")])
            add_clocks_around_events(is_recorded)
        before, began = wrapped.totals(), time.perf_counter()
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        torch.cuda.synchronize()
        is_timed = is_recorded and recorder.active().timeline.is_timed
        spent = {name: total - before.get(name, 0) for name, total in wrapped.totals().items()}
        steps.append((is_timed, time.perf_counter() - began, spent))
    assert fake_gpu.counts(rank)["collectives"] == 100 * len(steps)
    results.put(steps[-STEPS:])
    dist.destroy_process_group()


def steps_of_all_ranks(is_recorded):
    """Returns for each step whether it was timed, its length, and the time between the clocks."""
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    ranks = [fork.Process(target=train, args=(rank, is_recorded, results)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    steps = [step for _ in ranks for step in results.get(timeout=600)]
    for rank in ranks:
        rank.join()
    return steps


def medians_us(steps):
    return {name: statistics.median(step[2][name] for step in steps) * 1e6 for name in steps[0][2]}


def share(what, us, detail=""):
    report(what, us / STEP_SECONDS / 1e4, at_most=0.5, detail=f"{us:.0f} us{detail}")


plain, recorded = steps_of_all_ranks(False), steps_of_all_ranks(True)
clocks, added = medians_us(plain), {}
for is_timed, what in ((True, "a timed step"), (False, "any other step")):
    spent = medians_us([step for step in recorded if step[0] == is_timed])
    added[is_timed] = sum(spent.values()) - sum(clocks.values())
    share(f"FSDP2, {what}, % of 100 ms", added[is_timed])
    parts = (f"{name} {us - clocks[name]:.0f}" for name, us in spent.items())
    print("      ", ", ".join(parts), flush=True)
own = f"; the host takes {statistics.median(step[1] for step in plain) * 1000:.0f} ms for a step"
share("  in a long job, %", TIMED_SHARE * added[True] + (1 - TIMED_SHARE) * added[False], own)
