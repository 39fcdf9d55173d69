"""Default recording in each step of a 26-table model, and what DISTLOG_IDS adds."""

import ctypes
import multiprocessing
import os
import statistics
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.measuring import Stopwatch, report

STEPS, BATCH, BLOCK = 2000, 512, 50
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEYS = [f"cat_{i}" for i in range(26)]


def count_the_split(watch=None):
    """Times what the split of time adds. Memory is sampled by the thread."""
    import distlog
    from distlog.integrations.torch.ledger.timing import ReductionWaits
    from distlog.recording.timeline import Timeline

    watch = watch or Stopwatch()
    for name in ("enter", "leave", "compute", "_end_step"):
        watch.around(Timeline, name)
    for name in ("begin_pass", "begin_wait", "end_pass"):
        watch.around(ReductionWaits, name)
    distlog.init()
    return watch


def count_distlog():
    """Times each place at which a step enters distlog."""
    from distlog.integrations.torch import backward, module_calls, optimizers
    from distlog.integrations.torch.ledger import calls, native
    from distlog.integrations.torchrec import inputs, phases, pipelining
    from distlog.recording.steps import StepCounter

    watch = Stopwatch()
    for owner, *names in (
        (StepCounter, "begin", "enter"),
        (module_calls, "_before", "_after"),
        (optimizers, "_before_step", "_after_step"),
        (inputs, "_see_batch", "_see_served"),
        (phases, "_start", "_finish"),
        (phases._Clock, "switch"),
        (calls, "_enter_collective"),
        (native, "_enter_backward", "_leave"),
        (backward, "_tell"),
        (pipelining, "record_once"),
    ):
        for name in names:
            watch.around(owner, name)
    return count_the_split(watch)


def count_ids():
    import distlog
    from distlog.integrations.torchrec import ids

    watch = Stopwatch()
    watch.around(ids.Profiler, "add")
    distlog.init(ids="1")
    return watch


def watchdog_seconds():
    """It is the one other thread that runs Python."""
    [thread] = sys._current_frames().keys() - {threading.get_ident()}
    return time.clock_gettime(time.pthread_getcpuclockid(thread))


def train(recorded, turn):
    watch = recorded and recorded()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    tables = [EmbeddingBagConfig(20_000, 32, key, feature_names=[key]) for key in KEYS]
    sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.SGD, sparse.parameters(), {"lr": 0.01})
    model = DistributedModelParallel(DLRMTrain(DLRM(sparse, 13, [256, 32], [256, 128, 1])))
    dense = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(dense, lr=0.01), torch.device("cpu"))

    def batch():
        ids = torch.randint(20_000, (len(KEYS) * BATCH,))
        features = KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))
        return Batch(torch.randn(BATCH, 13), features, torch.ones(BATCH))

    batches = iter(batch, None)
    before = watch and (watch.seconds, watchdog_seconds())
    while turn.recv():
        start = time.perf_counter()
        for _ in range(BLOCK):
            pipeline.progress(batches)
        turn.send((time.perf_counter() - start) / BLOCK)
    turn.send(watch and (watch.seconds - before[0], watchdog_seconds() - before[1]))


def main():
    # By chance one job would return its memory at each step and the other not, which costs 15%.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
    pipes, processes = {}, {}
    blocks = {count_distlog: [], None: [], count_ids: [], count_the_split: []}
    for recorded in blocks:
        pipes[recorded], theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=quietly, args=(recorded, theirs)
        )
        process.start()
        processes[recorded] = psutil.Process(process.pid)
        processes[recorded].cpu_affinity(psutil.Process().cpu_affinity()[:1])  # cores differ
    # The jobs take turns, and those that wait are stopped, their watchdogs included.
    for turn in range(STEPS // BLOCK):
        for recorded, pipe in list(pipes.items())[:: 1 if turn % 2 else -1]:
            processes[recorded].resume()
            pipe.send(True)
            blocks[recorded].append(pipe.recv())
            processes[recorded].suspend()
    for recorded, pipe in pipes.items():
        processes[recorded].resume()
        pipe.send(False)
    hooks, thread = (total / STEPS * 1e6 for total in pipes[count_distlog].recv())
    step_us = statistics.median(blocks[None]) * 1e6
    detail = f"{hooks:.1f} in hooks, {thread:.1f} in the watchdog thread"
    report("us a step, counted", hooks + thread, at_most=50, detail=detail)
    share = (hooks + thread) / step_us * 100
    report("% of the step, counted", share, at_most=0.5, detail=f"step {step_us / 1000:.1f} ms")
    paired = [
        (on / off - 1) * 100 for on, off in zip(blocks[count_distlog], blocks[None], strict=True)
    ]
    noise = 1.25 * statistics.stdev(paired[1:]) / len(paired) ** 0.5  # of a median
    report(
        "% of the step, paired runs",
        statistics.median(paired),
        at_most=0.5,
        detail=f"+- {noise:.1f}",
    )
    split_us = pipes[count_the_split].recv()[0] / STEPS * 1e6
    detail = f"{split_us:.0f} us"
    report(
        "of that, the split of time, % of the step",
        split_us / step_us * 100,
        at_most=0.5,
        detail=detail,
    )
    ids_us = pipes[count_ids].recv()[0] / STEPS * 1e6
    report(
        "DISTLOG_IDS, % of the step", ids_us / step_us * 100, at_most=3, detail=f"{ids_us:.0f} us"
    )


def quietly(*arguments):
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    train(*arguments)


main()
