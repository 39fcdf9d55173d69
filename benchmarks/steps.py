"""Default recording in each step of a 26-table model on two ranks, and what DISTLOG_IDS adds."""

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

import distlog
from benchmarks import wrapped
from benchmarks.measuring import report

STEPS, BATCH, BLOCK, RANKS = 2000, 512, 50, 2
FORK = multiprocessing.get_context("fork")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEYS = [f"cat_{i}" for i in range(26)]


def clocks_alone():
    pass


def with_ids():
    distlog.init(ids="1")


def watchdog_seconds():
    """It is the one other thread that runs Python."""
    others = sys._current_frames().keys() - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in others)


def train(set_up, rank, turn):
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), DISTLOG_DIR=set_up.__name__)
    wrapped.add_inner_clocks()
    set_up()
    store = dist.FileStore(f"{set_up.__name__}.store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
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
    wrapped.add_outer_clocks()
    before = watchdog_seconds()
    wrapped.seconds.clear()
    while turn.recv():
        start = time.perf_counter()
        for _ in range(BLOCK):
            pipeline.progress(batches)
        turn.send((time.perf_counter() - start) / BLOCK)
    turn.send({**wrapped.seconds, "the thread": watchdog_seconds() - before})


class Job:
    """It is stopped between its turns, its threads included."""

    def __init__(self, set_up):
        self.steps_us, self._pipes, self._ranks = [], [], []
        for rank in range(RANKS):
            ours, theirs = multiprocessing.Pipe()
            process = FORK.Process(target=train, args=(set_up, rank, theirs), daemon=True)
            process.start()
            self._pipes.append(ours)
            self._ranks.append(psutil.Process(process.pid))

    def _ask(self, goes_on):
        for rank, pipe in zip(self._ranks, self._pipes, strict=True):
            rank.resume()
            pipe.send(goes_on)
        return [pipe.recv() for pipe in self._pipes]

    def take_turn(self):
        self.steps_us.append(self._ask(True)[0] * 1e6)
        for rank in self._ranks:
            rank.suspend()

    def finish(self):
        """In us a step, the mean of the ranks."""
        totals = self._ask(False)
        return {name: sum(own[name] for own in totals) / RANKS / STEPS * 1e6 for name in totals[0]}


def main():
    # By chance one job would return its memory at each step and the other not, which costs 15%.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
    jobs = [
        Job(set_up) for set_up in (clocks_alone, wrapped.add_least_wrappers, distlog.init, with_ids)
    ]
    for turn in range(STEPS // BLOCK):
        for job in jobs[:: 1 if turn % 2 else -1]:
            job.take_turn()
    clocks, *others = (job.finish() for job in jobs)
    least, ours, ids = ({name: own[name] - clocks[name] for name in clocks} for own in others)
    step_us = statistics.median(jobs[0].steps_us)

    def share(what, us, at_most, detail=""):
        report(what, us / step_us * 100, at_most=at_most, detail=f"{us:.0f} us{detail}")

    share("default recording, % of the step", sum(ours.values()), 0.5, f" of {step_us:.0f} us")
    print("      ", ", ".join(f"{name} {us:.0f}" for name, us in ours.items()))
    share("  the least that a ledger in Python does, %", sum(least.values()), 0.5)
    paired = [
        on / off * 100 - 100 for off, on in zip(*(jobs[n].steps_us for n in (0, 2)), strict=True)
    ]
    noise = 1.25 * statistics.stdev(paired[1:]) / len(paired) ** 0.5  # of a median
    report("  paired runs, %", statistics.median(paired), at_most=0.5, detail=f"+- {noise:.1f}")
    share("DISTLOG_IDS, % of the step", sum(ids.values()) - sum(ours.values()), 3)


if __name__ == "__main__":
    main()
