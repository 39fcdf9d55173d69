"""The host's time for default recording in a step of FSDP2 with 100 collectives, on fake GPUs."""

import multiprocessing
import os
import statistics

import fake_gpu
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state

import distlog
from benchmarks import wrapped
from benchmarks.measuring import report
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
    (torch.cuda.Event, "record"),
    (torch.cuda.Event, "wait"),
    (_fsdp_state.FSDPState, "_lazy_init"),
    (_fsdp_param_group, "foreach_reduce"),
]


def train(rank, is_recorded, results):
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    wrapped.add_inner_clocks(TARGETS)
    if is_recorded:
        distlog.init()
        schedule.is_timed = lambda count, *rest: count % 8 >= 4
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
        before = sum(wrapped.totals().values())
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        torch.cuda.synchronize()
        is_timed = is_recorded and recorder.active().timeline.is_timed
        steps.append((is_timed, (sum(wrapped.totals().values()) - before) * 1e6))
    assert fake_gpu.counts(rank)["collectives"] == 100 * len(steps)
    results.put(steps[-STEPS:])
    dist.destroy_process_group()


def steps_of_all_ranks(is_recorded):
    """Returns for each step whether it was timed, and the us between the clocks."""
    fork = multiprocessing.get_context("fork")
    results = fork.Queue()
    ranks = [fork.Process(target=train, args=(rank, is_recorded, results)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    steps = [step for _ in ranks for step in results.get(timeout=600)]
    for rank in ranks:
        rank.join()
    return steps


def share(what, us):
    report(what, us / STEP_SECONDS / 1e4, at_most=0.5, detail=f"{us:.0f} us")


clocks = statistics.median(us for _, us in steps_of_all_ranks(False))
steps = steps_of_all_ranks(True)
timed, others = (
    statistics.median(us - clocks for is_timed, us in steps if is_timed == kind)
    for kind in (True, False)
)
share("FSDP2, a long job, % of 100 ms", TIMED_SHARE * timed + (1 - TIMED_SHARE) * others)
share("  a timed step, %", timed)
share("  any other step, %", others)
