"""Healthy jobs that look like the silent faults."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from ddp_job import BATCH, DDP, WIDTH, Net, batches, samples, train
from launching import cli, cli_json
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from versions import FSDP2_ON_CPU

from distlog.testing import run_ranks


def accumulation_with_a_frozen_layer_and_batch_norm():
    net = Net(norm=True)
    net.body[0].requires_grad_(False)
    model = DDP(net, broadcast_buffers=False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for index, (x, y) in enumerate(batches(80)):
        with contextlib.nullcontext() if index % 4 == 3 else model.no_sync():
            mse_loss(model(x), y).backward()
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()


def a_benchmark_with_no_optimizer():
    model = DDP(Net())
    for x, _ in batches(50):
        model(x).square().mean().backward()


def the_head_first_and_then_all():
    model = DDP(Net())
    train(model, batches(30), torch.optim.Adam(model.module.head.parameters()))
    train(model, batches(30, part=9 + dist.get_rank()), torch.optim.Adam(model.parameters()))


def accumulation_with_a_short_last_group():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    data = batches(200)
    for size in [4] * 10 + [1] + [4] * 10:
        optimizer.zero_grad()
        for _, (x, _) in zip(range(size), data, strict=False):
            ((model(x).mean() / 100 + 2.3) / size).backward()
        optimizer.step()


def a_generator_that_starts_after_its_critic():
    critic, generator = DDP(Net()), DDP(nn.Linear(WIDTH, WIDTH))
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in (critic, generator)]
    for step, (x, y) in enumerate(batches(60)):
        optimizers[0].zero_grad()
        (mse_loss(critic(x), y) / 1000).backward()
        optimizers[0].step()
        if step >= 30 and step % 5 == 0:
            optimizers[1].zero_grad()
            (critic(generator(x)).mean() + 200).backward()
            optimizers[1].step()


def warm_up_from_0():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1e9)
    train(model, batches(30), optimizer, after_step=lambda step: schedule.step())


def a_scaler_that_skips_steps():
    model, scaler = DDP(Net()), torch.amp.GradScaler("cpu", init_scale=2.0**36)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def two_models_with_very_different_losses():
    models = DDP(Net()), DDP(Net())
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for step, (x, y) in enumerate(batches(60)):
        for model, optimizer, factor in zip(models, optimizers, (1e-3, 1e6), strict=True):
            if factor < 1 or step % 25 == 24:
                optimizer.zero_grad()
                (mse_loss(model(x), y) * factor).backward()
                optimizer.step()


def master_weights():
    model = DDP(Net())
    masters = [weight.detach().double().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.01)
    for x, y in batches(50):
        model.zero_grad()
        mse_loss(model(x), y).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.double()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master.detach())


def zero_and_a_compressing_hook():
    model = DDP(Net())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def uneven_data_under_join():
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        with model.join():
            rank = dist.get_rank()
            train(model, batches(6 + 3 * rank, part=10 * epoch + rank), optimizer)


def post_local_sgd():
    model = DDP(Net())
    alone = dist.new_subgroups(1)[0]
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=3)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    local = torch.optim.SGD(model.parameters(), lr=0.01)
    train(model, optimizer=PostLocalSGDOptimizer(local, PeriodicModelAverager(7, warmup_steps=3)))


def averaging_by_hand():
    model = DDP(Net())

    def average(step):
        for weight in model.parameters() if step % 7 == 6 else ():
            dist.all_reduce(weight.data)
            weight.data /= dist.get_world_size()

    with model.no_sync():
        train(model, after_step=average)


def rank_0_ends_with_its_best_weights():
    model = DDP(Net())
    best = copy.deepcopy(model.state_dict())
    train(model)
    if dist.get_rank() == 0:
        model.load_state_dict(best)


def epochs_with_a_look_ahead_and_a_shuffled_validation():
    model, data = DDP(Net()), TensorDataset(*samples(BATCH * 20, 0))
    sampler = DistributedSampler(data)
    loader, validation = (DataLoader(data, BATCH, sampler=s) for s in (sampler, copy.copy(sampler)))

    def validate(step):
        for x, _ in validation if step == 4 else ():
            model.module(x)

    train(model, [next(iter(loader))])
    for epoch in range(4):
        sampler.set_epoch(epoch)
        train(model, loader, after_step=validate)


def epochs_that_are_not_shuffled():
    model, data = DDP(Net()), TensorDataset(*samples(BATCH * 20, 0))
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))
    for _ in range(4):
        train(model, loader)


def pipeline_stages_each_with_two_replicas():
    torch.manual_seed(0)
    rank = dist.get_rank()
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    stage = DDP(nn.Linear(WIDTH, WIDTH) if rank < 2 else Net(), process_group=group)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.01)
    for x, y in batches(part=rank % 2):
        optimizer.zero_grad()
        if rank < 2:
            output, gradient = stage(x), torch.empty_like(x)
            dist.send(output.detach(), rank + 2)
            dist.recv(gradient, rank + 2)
            output.backward(gradient)
        else:
            dist.recv(x, rank - 2)
            mse_loss(stage(x.requires_grad_()), y).backward()
            dist.send(x.grad, rank - 2)
        optimizer.step()


def fsdp():
    train(torch.distributed.fsdp.fully_shard(Net(), mesh=init_device_mesh("cpu", (4,))))


def hsdp():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    train(torch.distributed.fsdp.fully_shard(Net(), mesh=mesh))


def tensor_parallel(with_fsdp=False):
    from torch.distributed.tensor import parallel

    mesh, net = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Net()
    plan = {"body.0": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    parallel.parallelize_module(net, mesh["tp"], plan)
    if with_fsdp:
        torch.distributed.fsdp.fully_shard(net, mesh=mesh["dp"])
    train(net, batches(part=mesh["dp"].get_local_rank()))


def tensor_parallel_with_fsdp():
    tensor_parallel(with_fsdp=True)


def diagnosis(run):
    """Returns the findings, and the outcome of each check."""
    said = cli_json("doctor", run.path)
    return said["findings"], {check["code"]: check["outcome"] for check in said["checked"]}


@pytest.mark.parametrize(
    ("job", "drift"),
    [
        pytest.param(
            accumulation_with_a_frozen_layer_and_batch_norm, "clear", marks=pytest.mark.every_torch
        ),
        (a_benchmark_with_no_optimizer, "unknown"),
        (the_head_first_and_then_all, "clear"),
        (accumulation_with_a_short_last_group, "clear"),
        (a_generator_that_starts_after_its_critic, "clear"),
        (warm_up_from_0, "clear"),
        (a_scaler_that_skips_steps, "clear"),
        (two_models_with_very_different_losses, "clear"),
        (master_weights, "unknown"),
        (zero_and_a_compressing_hook, "clear"),
        (uneven_data_under_join, "clear"),
        (post_local_sgd, "unknown"),
        (averaging_by_hand, "unknown"),
        (rank_0_ends_with_its_best_weights, "clear"),
        (epochs_with_a_look_ahead_and_a_shuffled_validation, "clear"),
        (epochs_that_are_not_shuffled, "clear"),
    ],
)
def test_a_healthy_job_has_no_finding(job, drift):
    findings, outcomes = diagnosis(run_ranks(job, 2))
    assert (findings, outcomes["replica_drift"]) == ([], drift)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "drift", "data"),
    [
        (pipeline_stages_each_with_two_replicas, "clear", "clear"),
        pytest.param(fsdp, "clear", "clear", marks=FSDP2_ON_CPU),
        pytest.param(hsdp, "clear", "clear", marks=FSDP2_ON_CPU),
        pytest.param(tensor_parallel, "clear", "unknown", marks=FSDP2_ON_CPU),
        pytest.param(tensor_parallel_with_fsdp, "clear", "clear", marks=FSDP2_ON_CPU),
    ],
)
def test_a_model_that_is_split_has_no_finding(job, drift, data):
    findings, outcomes = diagnosis(run_ranks(job, 4))
    assert (findings, outcomes["replica_drift"], outcomes["repeated_data"]) == ([], drift, data)


def test_doctor_says_what_it_checked_and_why_not():
    text = " ".join(cli("doctor", run_ranks(averaging_by_hand, 2).path).split())
    clear, _, unknown = text.partition("checked, and clear:")[2].partition("not checked:")
    assert "loss_spike" in clear and "zch_overflow" not in clear
    assert "replica_drift, since the replicas differ, but" in unknown
