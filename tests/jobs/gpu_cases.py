"""Small CUDA and NCCL jobs, for the fake GPUs of tests/fake_gpu. None knows of distlog.

    tests/fake_gpu/run PYTHON torchrun --standalone --nproc-per-node 3 tests/jobs/gpu_cases.py CASE

Each docstring gives the right answer: what `distlog doctor` should put first, or how `distlog perf`
should split the step. The `healthy*` cases must get no error or warning. Kernels take time and
their results read as zeros, so a finding about values on the device means nothing here: ignore
not_learning and repeated_data. A job that ends prints a line of RESULT and JSON on each rank."""

import dataclasses
import datetime
import json
import os
import queue
import sys
import time

import fake_gpu
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

RANK = int(os.environ["RANK"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
WIDTH, BATCH, STEPS, WARM_STEPS, FAULT_STEP = 8, 16, 30, 1, 7
TIMEOUT = datetime.timedelta(seconds=8)
RESULT = {"rank": RANK}


class Compute(torch.autograd.Function):
    """Keeps the device busy for that long in the forward pass, and as long again in the backward
    pass."""

    @staticmethod
    def forward(context, x, seconds, kernels):
        context.work = seconds, x.device, kernels
        fake_gpu.busy(*context.work)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        fake_gpu.busy(*context.work)
        return gradient, None, None


@torch.fx.wrap
def compute(x, seconds, kernels):
    return Compute.apply(x, seconds, kernels)


class Block(nn.Module):
    """`seconds` is for each pass. With many kernels the launch queue holds the host back, as in a
    large model."""

    def __init__(self, seconds=0.02, kernels=1):
        super().__init__()
        self.linear, self.seconds, self.kernels = nn.Linear(WIDTH, WIDTH), seconds, kernels

    def forward(self, x):
        return compute(self.linear(x), self.seconds, self.kernels)


def start(backend="nccl", **options):
    torch.cuda.set_device(DEVICE)
    dist.init_process_group(backend, timeout=TIMEOUT, **options)


def replicate(model):
    # From torch 2.15, DDP's first check needs a kernel's result, which the fake GPUs do not have.
    return DDP(model.to(DEVICE), device_ids=[DEVICE.index], init_sync=torch.__version__ < (2, 15))


def batch(step, rows=BATCH):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(step * 100 + RANK))


def batches(steps=STEPS):
    return (batch(step).to(DEVICE, non_blocking=True) for step in range(steps))


def timed(steps):
    """Passes the steps on, and prints the time that those after the first took on the device."""
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for index, step in enumerate(steps):
        if index == WARM_STEPS:
            began.record(torch.cuda.current_stream(DEVICE))
        yield step
    ended.record(torch.cuda.current_stream(DEVICE))
    ended.synchronize()
    RESULT["step_ms"] = round(began.elapsed_time(ended) / (index + 1 - WARM_STEPS), 1)


def train(model, data=None, after_step=lambda step, loss: loss.item()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, x in enumerate(timed(batches() if data is None else data)):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        after_step(step, loss.detach())


def nothing(step, loss):
    pass


# Healthy jobs


def healthy_ddp():
    """Nothing. A step is 100 ms of compute, and the host reads the loss after each."""
    start()
    train(replicate(Block(0.05)))


def healthy_without_set_device():
    """Nothing, and `contexts` is the rank's own device alone, recorded or not. The job only ever
    says `.to(rank)`."""
    dist.init_process_group("nccl", timeout=TIMEOUT)
    train(replicate(Block()), batches(70))
    RESULT["contexts"] = fake_gpu.contexts()


def healthy_gpu_bound_pipeline():
    """Nothing, and no input_bound: a step is 300 ms of compute, which hides the 150 ms that a batch
    takes to load."""
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
    from torchrec.distributed.types import ShardingPlan
    from torchrec.streamable import Pipelineable

    @dataclasses.dataclass
    class Batch(Pipelineable):
        dense: torch.Tensor

        def to(self, device, non_blocking=False):
            return Batch(self.dense.to(device, non_blocking=non_blocking))

        def record_stream(self, stream):
            self.dense.record_stream(stream)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(0.15, kernels=250)

        def forward(self, batch):
            loss = self.block(batch.dense).sum()
            return loss, loss.detach()

    def load():
        for step in range(STEPS + 2):
            time.sleep(0.15)
            yield Batch(batch(step).pin_memory())

    start("cpu:gloo,cuda:nccl")  # TorchRec broadcasts objects, and only gloo delivers them here.
    # There are no tables, since lookups need kernels that compute.
    model = DistributedModelParallel(
        Model().to(DEVICE), device=DEVICE, plan=ShardingPlan({}), sharders=[]
    )
    data = load()
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), lr=0.05), DEVICE)
    for _ in timed(range(STEPS)):
        pipeline.progress(data)


def healthy_overlapped_fsdp():
    """Nothing. A step is 480 ms of compute. Of its 24 collectives of 10 ms, compute hides all but
    20 ms."""
    from torch.distributed.fsdp import fully_shard

    start()
    model = nn.Sequential(*(Block(0.03, kernels=25) for _ in range(8))).to(DEVICE)
    for block in model:
        fully_shard(block)
    fully_shard(model)
    fake_gpu.set_collective_seconds(0.01)
    train(model, batches(22), after_step=nothing)


def healthy_plain_all_reduce():
    """Nothing. A step is 150 ms of compute and then 150 ms of communication, in an all_reduce that
    nothing hides."""

    def average(step, loss):
        fake_gpu.set_collective_seconds(0.15)
        dist.all_reduce(loss)
        fake_gpu.set_collective_seconds(0)

    start()
    train(replicate(Block(0.075, kernels=250)), after_step=average)


def healthy_expanded_input():
    """Nothing, and `peak_bytes` is about the same, recorded or not: the mask stores 8 MiB, and is a
    view of 256 MiB."""

    class Masked(Block):
        def forward(self, inputs):
            return super().forward(inputs["x"])

    start()
    mask = torch.empty(1, 1, 2048, 2048, dtype=torch.bfloat16, device=DEVICE).expand(
        1, 32, 2048, 2048
    )
    train(replicate(Masked()), ({"mask": mask, "x": x} for x in batches(40)))
    RESULT["peak_bytes"] = torch.cuda.max_memory_allocated(DEVICE)


def healthy_launch_count():
    """Nothing. In 40 steps of a model with 120 parameters, recording adds few `launches` and no
    `syncs`."""
    start()
    model = replicate(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(60))))
    before = fake_gpu.counts()
    train(model, batches(40), after_step=nothing)
    made = fake_gpu.counts() - before
    RESULT.update({name: made[name] for name in ("launches", "copies", "syncs", "blocking_copies")})


# Jobs that hang, until torch's watchdog aborts them


def stuck_loader():
    """hang, rank 1, at step 7, in `next_batch`: it waits for its queue and not for its GPU,
    although the line has a copy to the device. The others have issued DDP's all_reduce, and wait in
    `loss.item()`."""
    loaded = queue.Queue()
    for step in range(FAULT_STEP if RANK == 1 else STEPS):
        loaded.put(batch(step))

    def next_batch():
        return loaded.get().to(DEVICE)

    start()
    train(replicate(Block()), (next_batch() for _ in range(STEPS)))


def skipped_collective():
    """collective_mismatch, rank 1, at step 7: it skips the all_reduce in `log_mean`, and goes on to
    DDP's."""

    def log_mean(step, loss):
        if (RANK, step) != (1, FAULT_STEP):
            dist.all_reduce(loss)
        loss.item()

    start()
    train(replicate(Block()), after_step=log_mean)


def split_group_mismatch():
    """collective_mismatch, rank 2, at step 7, in the mesh's group `shard`, which is split from the
    default one: it calls all_gather where the others call all_reduce. Both are functional
    collectives, in `share`."""
    import torch.distributed._functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh

    start(device_id=DEVICE)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = TIMEOUT  # A mesh's groups do not inherit the timeout.
    shape, names = (1, dist.get_world_size()), ("replica", "shard")
    mesh = init_device_mesh(
        "cuda", shape, mesh_dim_names=names, backend_override={"shard": ("nccl", options)}
    )

    def share(step, loss):
        if (RANK, step) == (2, FAULT_STEP):
            shared = functional.all_gather_tensor(loss.reshape(1), 0, mesh["shard"])
        else:
            shared = functional.all_reduce(loss, "sum", mesh["shard"])
        shared.sum().item()

    train(replicate(Block()), after_step=share)


def crossed_sends():
    """A deadlock of ranks 0 and 1, at step 7, in `swap`: each sends to the other before it
    receives. Rank 2 is not at fault, and waits in the next step's all_reduce."""

    def swap(step, loss):
        mine, theirs = torch.empty(2**22, device=DEVICE), torch.empty(2**22, device=DEVICE)
        if RANK == 0 or (RANK, step) == (1, FAULT_STEP):
            dist.send(mine, 1 - RANK)
            dist.recv(theirs, 1 - RANK)
        elif RANK == 1:
            dist.recv(theirs, 0)
            dist.send(mine, 0)
        loss.item()

    start()
    train(replicate(Block()), after_step=swap)


# Devices that go wrong


def slow_gpu():
    """straggler, rank 2: its GPU is at 90 C and throttled to half its clock. It computes for 200 ms
    a step. The others compute for 100 ms, and wait for 100 ms."""
    start()
    if RANK == 2:
        fake_gpu.throttle(DEVICE)
    train(replicate(Block(0.05)), batches(50))


def ecc_error():
    """hardware_fault and then crash, rank 1, at step 7: its GPU had an uncorrectable ECC error (Xid
    48). The hardware is at fault, and not the line that met the error."""

    def data():
        for step, x in enumerate(batches()):
            if (RANK, step) == (1, FAULT_STEP):
                # Or NCCL's watchdog may meet the error first, and abort the rank.
                dist.group.WORLD._wait_for_pending_works()
                fake_gpu.add_ecc_errors(DEVICE, uncorrected=1)
                fake_gpu.remap_rows(DEVICE)
                fake_gpu.raise_xid(DEVICE, 48)
                fake_gpu.fail(DEVICE)
            yield x

    start()
    train(replicate(Block()), data())


def hung_gpu():
    """hardware_fault and then hang, rank 2, at step 7: its GPU fell off the bus (Xid 79) inside a
    kernel. Every host has issued the same all_reduce and waits in `loss.item()`, but rank 2's
    device never started it."""

    steps = iter(range(STEPS))

    class Failing(Block):
        def forward(self, x):
            if (RANK, next(steps)) == (2, FAULT_STEP):
                fake_gpu.hang(DEVICE)
                fake_gpu.raise_xid(DEVICE, 79)
            return super().forward(x)

    start()
    train(replicate(Failing()))


def out_of_memory():
    """out_of_memory, rank 1, at step 26, on a GPU of 2 GiB: its memory has grown by 64 MiB a step,
    since it keeps each step's activations in a list. The others stay level."""
    kept = []

    class Wide(Block):
        def forward(self, x):
            activations = x.new_empty(2**24)
            if RANK == 1:
                kept.append(activations)
            return super().forward(x)

    fake_gpu.set_memory_limit(DEVICE, 2 * 2**30)
    start()
    train(replicate(Wide(0.1)), batches(40))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.stdout.write(f"RESULT {json.dumps(RESULT)}\n")
    dist.destroy_process_group()
