"""Lookups and all-to-alls are timed by the GPU's clock, however far ahead the host is."""

import types

import fake_gpu
import pytest
import torch
import torch.distributed as dist
from launching import cli, cli_json
from on_gpus import on_gpus
from torch import nn

STEPS, EXCHANGE_MS, KERNEL_MS = 8, 3, 5
LOOKUP_MS = (40, 10)  # by rank; the backward pass takes twice as long


class Lookup(torch.autograd.Function):
    """Stands in for FBGEMM's kernel, which needs a GPU that computes."""

    @staticmethod
    def forward(context, weight, ms):
        context.ms = ms
        fake_gpu.busy(ms / 1000)
        return weight.new_empty(8, 4)

    @staticmethod
    def backward(context, gradient):
        fake_gpu.busy(2 * context.ms / 1000)
        return None, None


class Kernel(nn.Module):
    _config = types.SimpleNamespace(embedding_tables=[types.SimpleNamespace(name="t")])

    def forward(self, weight, ms):
        return Lookup.apply(weight, ms)


def job(rank):
    from torchrec.distributed.dist_data import PooledEmbeddingsAllToAll

    import distlog
    from distlog.integrations.torch import readback
    from distlog.integrations.torchrec import lookup_times

    device, kernel, sharded = torch.device("cuda", rank), Kernel(), nn.Module()
    sender = PooledEmbeddingsAllToAll(dist.group.WORLD, [4, 4], device)
    sharded._device, sharded._output_dists = device, [sender]
    sharded._lookups = [types.SimpleNamespace(_emb_modules=[kernel])]
    sharder = types.SimpleNamespace(name="Sharder")
    lookup_times.follow(sharded, types.SimpleNamespace(call=0, module="bags", sharder=sharder))
    weight = torch.empty(4, device=device, requires_grad=True)
    fake_gpu.set_collective_seconds(EXCHANGE_MS / 1000)

    def train(steps):
        for step in steps:
            distlog.step(step)
            fake_gpu.busy(0.2)  # the dense part, which keeps the host ahead
            sender(kernel(weight, LOOKUP_MS[rank])).wait().sum().backward()

    train(range(1))
    before = fake_gpu.counts()
    train(range(1, STEPS))
    counts = fake_gpu.counts() - before
    torch.cuda.synchronize()
    readback.drain()
    distlog.step(STEPS)
    return {"counts": counts, "contexts": fake_gpu.contexts()}


def times_ms(step):
    [(_, forward_ms, backward_ms)], exchanges = step["kernels_ms"], step["exchanges_ms"]
    return [forward_ms, backward_ms, exchanges["fwd_comms"], exchanges["bwd_comms"]]


def test_kernels_and_all_to_alls_are_timed_on_the_stream_with_no_sync():
    outcome = on_gpus(job, 2)
    for rank, result in enumerate(outcome.results):
        assert result["contexts"] == [rank]
        assert not result["counts"].keys() & {"syncs", "blocking_copies"}
        steps = [e.data for e in outcome.run.events("torchrec.lookup_times") if rank in e.ranks]
        assert len(steps) >= STEPS - 2
        # The quicker rank waits for the other's lookups, and for its last backward pass.
        waited_ms = 3 * (max(LOOKUP_MS) - LOOKUP_MS[rank])
        expected = [LOOKUP_MS[rank], 2 * LOOKUP_MS[rank], EXCHANGE_MS + waited_ms, EXCHANGE_MS]
        # A host that stalls leaves its GPU idle, which changes the times of that step.
        assert pytest.approx(expected, abs=0.5) in map(times_ms, steps)


def job_with_fbgemm(rank):
    """On one rank a lookup needs no result of a kernel, apart from TorchRec's check of a batch."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.distributed import DistributedModelParallel, embeddingbag
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
    from torchrec.distributed.types import ShardingPlan

    embeddingbag.validate_keyed_jagged_tensor = lambda *args, **kwargs: True
    device, table = torch.device("cuda", rank), EmbeddingBagConfig(99, 16, "t", feature_names=["a"])
    bags = EmbeddingBagCollection([table], device=torch.device("meta"))
    placed = {"t": table_wise(rank=0, compute_kernel="fused")}
    plan = ShardingPlan({"": construct_module_sharding_plan(bags, placed, device_type="cuda")})
    model = DistributedModelParallel(bags, device=device, plan=plan)
    ids = KeyedJaggedTensor(["a"], torch.arange(8), lengths=torch.ones(8, dtype=torch.int32)).sync()
    ids, launches = ids.to(device), []

    def count(*args):
        launches.append(fake_gpu.counts()["launches"])

    [kernel] = model.module._lookups[0]._emb_modules
    kernel.register_forward_pre_hook(count)
    kernel.register_forward_hook(count)
    fake_gpu.set_kernel_seconds(KERNEL_MS / 1000)
    for _ in range(STEPS):
        loss = model(ids).values().sum()
        count()
        loss.backward()
        count()
    torch.cuda.synchronize()
    for _ in range(2):  # a step's times are recorded two steps later
        model(ids).values().sum().backward()
    before, after, before_backward, after_backward = launches[4 * STEPS - 4 : 4 * STEPS]
    return after - before, after_backward - before_backward


def test_fbgemms_own_kernels_are_what_plan_shows():
    outcome = on_gpus(job_with_fbgemm, 1, backend="cpu:gloo,cuda:nccl")
    [(forward, whole_backward)] = outcome.results
    [rank] = cli_json("plan", outcome.run.path)["ranks"]
    ms = rank["measured_terms_ms"]
    assert ms["fwd_compute"] >= forward * KERNEL_MS > 0
    assert ms["bwd_compute"] >= whole_backward * KERNEL_MS / 2 > 0  # the rest is the sum's
    assert "measured by CUDA events" in cli("plan", outcome.run.path)
