"""Default recording in each step of a 26-table model on two ranks, and what DISTLOG_IDS adds."""

import ctypes
import multiprocessing
import os
import statistics
import time

import psutil
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, comm_ops
from torchrec.distributed import embedding_sharding as sharding
from torchrec.distributed.batched_embedding_kernel import BatchedFusedEmbeddingBag
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.tw_sharding import TwPooledEmbeddingDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.optimizers import in_backward_optimizer_filter

import distlog
from benchmarks import wrapped
from benchmarks.measuring import report
from distlog.recording.hot import compiled

STEPS, BATCH, BLOCK, RANKS = 2000, 512, 50, 2
FORK = multiprocessing.get_context("fork")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEYS = [f"cat_{i}" for i in range(26)]
LATE_STEPS = 500  # the last ones, of which few are sampled
TARGETS = [
    *((dist.ProcessGroup, name) for name in ("alltoall_base", "all_to_all_single")),
    (TrainPipelineSparseDist, "progress"),
    (TrainPipelineSparseDist, "_next_batch"),
    (DistributedModelParallel, "__call__"),
    (BatchedFusedEmbeddingBag, "__call__"),
    (TwPooledEmbeddingDist, "__call__"),
    (ShardedEmbeddingBagCollection, "input_dist"),
    (ShardedEmbeddingBagCollection, "compute_and_output_dist"),
    (comm_ops.Request, "_wait_impl"),
    (sharding.KJTListAwaitable, "_wait_impl"),
    (sharding.KJTListSplitsAwaitable, "_wait_impl"),
    (sharding.FusedKJTListSplitsAwaitable, "_wait_impl"),
]


def clocks_alone():
    pass


def with_ids():
    distlog.init(ids="1")


def in_python():
    compiled.extension = None
    distlog.init()


def train(set_up, rank, turn):
    os.dup2(os.open("stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), DISTLOG_DIR=set_up.__name__)
    wrapped.add_inner_clocks(TARGETS)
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
    wrapped.add_outer_clocks(TARGETS)
    wrapped.find_watchdog()
    while turn.recv():
        before, start = wrapped.totals(), time.perf_counter()
        for _ in range(BLOCK):
            pipeline.progress(batches)
        took = time.perf_counter() - start
        spent = {name: total - before.get(name, 0) for name, total in wrapped.totals().items()}
        turn.send((took, spent))


class Job:
    """It is stopped between its turns, its threads included."""

    def __init__(self, set_up):
        self.steps_us, self._spent, self._pipes, self._ranks = [], [], [], []
        for rank in range(RANKS):
            ours, theirs = multiprocessing.Pipe()
            process = FORK.Process(target=train, args=(set_up, rank, theirs), daemon=True)
            process.start()
            self._pipes.append(ours)
            self._ranks.append(psutil.Process(process.pid))

    def _tell(self, goes_on):
        for rank, pipe in zip(self._ranks, self._pipes, strict=True):
            rank.resume()
            pipe.send(goes_on)

    def take_turn(self):
        self._tell(True)
        took, spent = zip(*(pipe.recv() for pipe in self._pipes), strict=True)
        self.steps_us.append(took[0] / BLOCK * 1e6)
        self._spent += spent
        for rank in self._ranks:
            rank.suspend()

    def finish(self):
        self._tell(False)

    def spent_us(self, steps=STEPS):
        """In each of the last so many steps, by place, as the mean of the ranks."""
        blocks = self._spent[-steps // BLOCK * RANKS :]
        return {
            name: statistics.mean(block[name] for block in blocks) / BLOCK * 1e6
            for name in blocks[0]
        }


def start(*set_ups):
    # By chance one job would return its memory at each step and the other not, which costs 15%.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
    return [Job(set_up) for set_up in set_ups]


def share(what, job, clocks, steps=STEPS, at_most=0.5):
    """Reports what the job spent beyond the clocks themselves, and where."""
    base, step_us = clocks.spent_us(steps), statistics.median(clocks.steps_us)
    added = {name: us - base[name] for name, us in job.spent_us(steps).items()}
    us = sum(added.values())
    report(what, us / step_us * 100, at_most=at_most, detail=f"{us:.0f} us of {step_us:.0f} us")
    print("      ", ", ".join(f"{name} {us:.0f}" for name, us in added.items()), flush=True)


def main():
    clocks, ours, python, ids = jobs = start(clocks_alone, distlog.init, in_python, with_ids)
    for turn in range(STEPS // BLOCK):
        for job in jobs[:: 1 if turn % 2 else -1]:
            job.take_turn()
    for job in jobs:
        job.finish()
    share(f"default recording in {compiled.language()}, % of the step", ours, clocks)
    share(f"  in the last {LATE_STEPS} steps, %", ours, clocks, LATE_STEPS)
    share("  with the hot core in Python, %", python, clocks)
    paired = [on / off * 100 - 100 for off, on in zip(clocks.steps_us, ours.steps_us, strict=True)]
    noise = 1.25 * statistics.stdev(paired[1:]) / len(paired) ** 0.5  # of a median
    report("  paired runs, %", statistics.median(paired), at_most=0.5, detail=f"+- {noise:.1f}")
    share("DISTLOG_IDS, % of the step", ids, ours, at_most=3)


if __name__ == "__main__":
    main()
