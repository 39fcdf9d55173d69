"""Small TorchRec jobs that each go wrong in one way that users meet. None knows of distlog.

    torchrun --standalone --nproc-per-node 2 faults.py CASE [STEP]

Each case's docstring gives the finding that `distlog doctor` should put first.
STEP (default 3) is when a crash, a kill, a NaN or the end of the data comes.
"""

import ctypes
import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

CPU = torch.device("cpu")
FEATURES = ["user", "item", "shop", "tags"]
ROWS, DIM, BATCH = 100_000, 64, 32
FAULT_STEP = int(sys.argv[2]) if len(sys.argv) > 2 else 3
STEPS = FAULT_STEP + 5
RANK = int(os.environ["RANK"])


class Model(nn.Module):
    def __init__(self, rows=ROWS):
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=f"t_{f}", num_embeddings=rows, embedding_dim=DIM, feature_names=[f]
            )
            for f in FEATURES
        ]
        self.sparse = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.bottom = nn.Linear(4, 8)
        self.top = nn.Linear(8 + DIM * len(FEATURES), 1)

    def lookup(self, features):
        return self.sparse(features)

    def forward(self, batch):
        joined = torch.cat(
            [self.bottom(batch.dense_features), self.lookup(batch.sparse_features).values()], 1
        )
        loss = nn.functional.binary_cross_entropy_with_logits(
            self.top(joined).squeeze(1), batch.labels
        )
        return loss, loss.detach()


def make_batch(step, ids_per_sample=(1, 1, 1, 1)):
    gen = torch.Generator().manual_seed(step * 100 + RANK)
    lengths = torch.tensor(ids_per_sample).repeat_interleave(BATCH)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=gen)
    dense = torch.randn(BATCH, 4, generator=gen)
    return Batch(
        dense,
        KeyedJaggedTensor(keys=FEATURES, values=ids, lengths=lengths),
        (dense[:, 0] > 0).float(),
    )


def shard(model=None, fused_params=None, constraints=None, **topology):
    model = model or Model()
    sharders = [EmbeddingBagCollectionSharder(fused_params=fused_params)]
    constraints = constraints or {
        f"t_{f}": ParameterConstraints(sharding_types=["table_wise"]) for f in FEATURES
    }
    planner = EmbeddingShardingPlanner(
        Topology(world_size=dist.get_world_size(), compute_device="cpu", **topology),
        batch_size=BATCH,
        constraints=constraints,
    )
    return DistributedModelParallel(
        model, device=CPU, plan=planner.collective_plan(model, sharders), sharders=sharders
    )


def train(model, batch_at=make_batch, steps=STEPS, before_step=lambda step: None):
    optimizer = torch.optim.SGD(
        [*model.module.bottom.parameters(), *model.module.top.parameters()], lr=0.1
    )
    for step in range(steps):
        before_step(step)
        optimizer.zero_grad()
        loss, _ = model(batch_at(step))
        loss.backward()
        optimizer.step()
    print(f"rank {RANK} finished with loss {loss.item():.6f}", flush=True)


def on_rank(rank, action):
    return lambda step: action() if (RANK, step) == (rank, FAULT_STEP) else None


def fail():
    raise ValueError("shard 17 of the click log is corrupt")


def healthy():
    """No error and no warning."""
    train(shard())


def exception():
    """crash, rank 1, with the ValueError's stack. Rank 0 only lost its peer."""
    train(shard(), before_step=on_rank(1, fail))


def slow_cleanup():
    """crash, rank 1. torchrun blames rank 0, and the ValueError is never printed."""
    try:
        train(shard(), before_step=on_rank(1, fail))
    finally:
        dist.destroy_process_group()
        if RANK == 1:
            time.sleep(60)


def sigkill():
    """killed, rank 0, with the signal, its last step and its memory."""
    train(shard(), before_step=on_rank(0, lambda: os.kill(os.getpid(), signal.SIGKILL)))


def segfault():
    """killed, rank 1, with the Python stack at the fault."""
    train(shard(), before_step=on_rank(1, lambda: ctypes.string_at(0)))


def uneven_data():
    """hang, rank 0: out of batches, it sits in a barrier while rank 1 waits in all-to-all."""
    train(shard(), steps=FAULT_STEP + RANK)
    dist.barrier()


def straggler():
    """straggler, rank 1: everybody's steps are slow, but only rank 1 is late."""
    train(shard(), steps=30, before_step=lambda step: time.sleep(0.15 * RANK))


def swapped_plans():
    """plan_mismatch, naming t_user and t_item. The job exits 0 and trains on the wrong tables."""
    model = Model()
    owners = {"t_user": RANK, "t_item": 1 - RANK, "t_shop": 0, "t_tags": 1}
    choices = {
        name: table_wise(rank=owner, compute_kernel="fused") for name, owner in owners.items()
    }
    plan = ShardingPlan(
        {"sparse": construct_module_sharding_plan(model.sparse, choices, device_type="cpu")}
    )
    train(DistributedModelParallel(model, device=CPU, plan=plan))


def no_fit():
    """no_plan, rank 0: which tables do not fit, and by how many bytes."""
    shard(Model(rows=50_000_000), ddr_cap=8 << 30)


def optimizer_bytes():
    """memory_underestimated: Adagrad through fused_params takes twice the planned bytes."""
    train(shard(fused_params={"optimizer": EmbOptimType.EXACT_ADAGRAD}, ddr_cap=80 << 20))


def pooling():
    """pooling_mismatch, t_user and t_shop: 80 ids a sample, not 1, and both on one rank."""
    train(shard(), batch_at=lambda step: make_batch(step, (80, 1, 80, 1)))


def constraint_typo():
    """unused_constraint: 't_usr' matches no table; t_user is the near miss."""
    train(shard(constraints={"t_usr": ParameterConstraints(sharding_types=["column_wise"])}))


def not_pipelined():
    """not_pipelined: `sparse` gets no overlap, as its input is changed inside forward."""

    class Permuting(Model):
        def lookup(self, features):
            return self.sparse(features.permute([0, 1, 2, 3]))

    model = shard(Permuting())
    pipeline = TrainPipelineSparseDist(
        model, torch.optim.SGD(model.module.top.parameters(), lr=0.1), CPU
    )
    batches = map(make_batch, range(STEPS))
    for _ in range(STEPS):
        pipeline.progress(batches)


def bad_id():
    """id_out_of_range, t_item, sent by rank 0. FBGEMM reads row 0 instead and names no table."""

    def batch_at(step):
        batch = make_batch(step)
        if RANK == 0:
            batch.sparse_features.values()[BATCH] = ROWS
        return batch

    train(shard(), batch_at)


def nan_input():
    """non_finite, rank 1, in the dense input. One step later every rank has it."""

    def batch_at(step):
        batch = make_batch(step)
        if (RANK, step) == (1, FAULT_STEP):
            batch.dense_features[0, 0] = float("nan")
        return batch

    train(shard(), batch_at)


def feature_order():
    """feature_order, rank 1, from step 2: TorchRec keeps the first batch's key order, silently."""

    def batch_at(step):
        batch = make_batch(step)
        if RANK == 1 and step >= 2:
            batch.sparse_features = batch.sparse_features.permute([1, 0, 2, 3])
        return batch

    train(shard(), batch_at)


def zch_full():
    """zch_overflow: nearly every id lands in the overflow row."""
    module = MCHManagedCollisionModule(
        zch_size=100,
        device=CPU,
        eviction_interval=2,
        eviction_policy=LFU_EvictionPolicy(),
        name="t_user",
    )
    for _ in range(STEPS):
        rows = module(
            {
                "user": JaggedTensor(
                    values=torch.randint(10**6, (200,)), lengths=torch.ones(200, dtype=torch.int64)
                )
            }
        )
    print(
        f"rank {RANK} overflow share {(rows['user'].values() == 99).float().mean():.2f}", flush=True
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=15))
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
