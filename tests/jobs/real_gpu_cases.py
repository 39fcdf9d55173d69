"""Jobs whose kernels compute, for a real GPU. None knows of distlog.

    torchrun --standalone --nproc-per-node 2 tests/jobs/real_gpu_cases.py CASE

A job that ends prints a line of RESULT and JSON on each rank, with its own figures. Kernels are
deterministic, so two runs of a healthy case give the same bits.
"""

import datetime
import hashlib
import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
WORDS, WIDTH, BATCH, LENGTH, STEPS, FAULT_STEP = 512, 128, 16, 64, 40, 9
RESULT = {"rank": RANK}


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, WORDS)
        self.to(DEVICE)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def text(steps=STEPS, share=RANK):
    generator = torch.Generator().manual_seed(share)
    return list(torch.randint(WORDS, (steps, BATCH, LENGTH), generator=generator).to(DEVICE))


def loss_of(model, tokens, dtype=torch.bfloat16):
    with torch.autocast("cuda", dtype, cache_enabled=False):
        logits = model(tokens)
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), (tokens.flatten() + 1) % WORDS)


def update(model, optimizer, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def run(model, step, batches, forbid_syncs=True):
    losses = []
    for index, batch in enumerate(batches):
        if index == 4 and forbid_syncs:  # torch itself waits for the device in the first steps
            torch.cuda.set_sync_debug_mode("error")
        losses.append(step(batch).detach().clone())
    torch.cuda.set_sync_debug_mode("default")
    RESULT["peak_bytes"] = torch.cuda.max_memory_allocated()
    RESULT["losses"] = torch.stack(losses).tolist()
    weights = [getattr(weight, "_local_tensor", weight).tolist() for weight in model.parameters()]
    drawn = torch.rand(4, device=DEVICE).tolist()
    RESULT["weights"] = hashlib.sha256(repr((weights, drawn)).encode()).hexdigest()


def train(model, batches=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)

    def step(tokens):
        return update(model, optimizer, loss_of(model, tokens))

    run(model, step, batches or text(), **options)


# Healthy jobs, which get no error or warning


def ddp():
    train(DDP(Language()))


def fsdp():
    model = Language()
    for block in model.blocks:
        fully_shard(block)
    train(fully_shard(model))


def first_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(Language(), use_orig_params=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)

    def step(tokens):
        (loss := loss_of(model, tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run(model, step, text())


def tensor_parallel():
    from torch.distributed.tensor import parallel

    model, mesh = Language(), init_device_mesh("cuda", (WORLD,))
    styles = {"linear1": parallel.ColwiseParallel(), "linear2": parallel.RowwiseParallel()}
    for block in model.blocks:
        parallel.parallelize_module(block, mesh, styles)
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=0.002, foreach=False)

    def step(tokens):
        (loss := loss_of(model, tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run(model, step, text(share=0))


def scaled():
    """The scale begins too high, so that the fused optimizer skips updates with no sync."""
    model, scaler = DDP(Language()), torch.amp.GradScaler(init_scale=2.0**24)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, fused=True)

    def step(tokens):
        loss = loss_of(model, tokens, torch.float16)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    run(model, step, text())


def compiled(mode=None):
    train(torch.compile(DDP(Language()), mode=mode), forbid_syncs=mode is None)
    counters = torch._dynamo.utils.counters
    RESULT["graphs"] = counters["stats"]["unique_graphs"]
    RESULT["graphs_not_captured"] = counters["inductor"]["cudagraph_skips"]


def compiled_into_cuda_graphs():
    compiled("reduce-overhead")


def captured_whole():
    """After three steps, one graph holds both passes and the update."""
    model, (*warm, tokens) = Language(), text(4, share=WORLD)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, capturable=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for batch in warm:
            update(model, optimizer, loss_of(model, batch))
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        loss = update(model, optimizer, loss_of(model, tokens))

    def step(batch):
        tokens.copy_(batch)
        graph.replay()
        return loss

    run(model, step, text())


def captured_blocks():
    model = Language()
    sample = torch.zeros(BATCH, LENGTH, WIDTH, device=DEVICE, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        model.blocks = torch.cuda.make_graphed_callables(model.blocks, (sample,))
    train(DDP(model))


def profiled():
    with torch.profiler.profile() as profile:
        train(DDP(Language()), text(12))
    RESULT["has_kernels"] = any(event.device_type.name == "CUDA" for event in profile.events())


def images():
    """It has cuDNN, channels last, and forked workers whose batches a thread pins."""
    torch.manual_seed(0)
    pictures = torch.randn(STEPS * BATCH * WORLD, 3, 32, 32)
    data = TensorDataset(pictures, (pictures[:, 0].mean((1, 2)) > 0).long())
    loader = DataLoader(
        data, BATCH, sampler=DistributedSampler(data), num_workers=2, pin_memory=True
    )
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(30), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(16, 2))
    model = DDP(model.to(DEVICE, memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(batch):
        x, labels = (part.to(DEVICE, non_blocking=True) for part in batch)
        logits = model(x.contiguous(memory_format=torch.channels_last))
        return update(model, optimizer, nn.functional.cross_entropy(logits, labels))

    run(model, step, loader)


def host_ahead():
    """Each step keeps the GPU busy for 100 ms, with so few kernels that the host runs far ahead.

    `host_ms` shows any call that waits for the device, whether or not torch takes it for a sync.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    marks, RESULT["host_ms"] = [torch.cuda.Event(enable_timing=True) for _ in range(STEPS)], []

    def step(x):
        began, index = time.perf_counter(), len(RESULT["host_ms"])
        marks[index].record()
        loss = model(x).square().mean()
        torch.cuda._sleep(200_000_000)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        RESULT["host_ms"].append(round((time.perf_counter() - began) * 1000, 1))
        return loss

    run(model, step, torch.randn(STEPS, BATCH, WIDTH, device=DEVICE))
    RESULT["step_ms"] = marks[10].elapsed_time(marks[-1]) / (STEPS - 11)


def open_receive():
    """Rank 0 trains while its GPU waits for an answer, which it asks for only after the update.

    So any call in a step that waits for the whole device would hang this job.
    """
    model, peer = Language(), 1 - RANK
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
    questions, answers = dist.new_group(), dist.new_group()
    question, answer = torch.zeros(2, 4, device=DEVICE)
    batches = text()

    def step(tokens):
        is_early = RANK == 0 and tokens is not batches[0]  # the job's own kernels have to load
        arrival = dist.irecv(answer, peer, answers) if is_early else None
        loss = update(model, optimizer, loss_of(model, tokens))
        (dist.recv if RANK else dist.send)(question, peer, questions)
        arrival.wait() if arrival else (dist.send if RANK else dist.recv)(answer, peer, answers)
        return loss

    run(model, step, batches)


def resumed():
    """The second run from one folder goes on at step 20, from a checkpoint saved in a thread."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = fully_shard(Language())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
    names, is_resumed = ("model_state_dict", "optim_state_dict"), os.path.exists("saved")
    if is_resumed:
        state = dict(zip(names, get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id="saved")
        set_state_dict(model, optimizer, **state)
    batches = text()[20:] if is_resumed else text()[:20]
    run(model, lambda tokens: update(model, optimizer, loss_of(model, tokens)), batches)
    if not is_resumed:
        state = dict(zip(names, get_state_dict(model, optimizer), strict=True))
        group = dist.new_group(backend="gloo")
        dcp.async_save(state, checkpoint_id="saved", process_group=group).result()


# Faults, on the last rank


def faulty(fault, steps=STEPS):
    model = DDP(Language())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
    for index, tokens in enumerate(text(steps)):
        if RANK == WORLD - 1 and index >= FAULT_STEP:
            fault(model, tokens, index)
        update(model, optimizer, loss_of(model, tokens)).item()


def bad_token():
    """crash, by a kernel's assert. The program is at fault, and not the GPU."""
    faulty(lambda model, tokens, index: tokens.fill_(WORDS))


def not_a_number():
    """non_finite."""

    def spoil(model, tokens, index):
        if index == FAULT_STEP:
            model.module.head.register_forward_hook(lambda module, inputs, out: out * torch.nan)

    faulty(spoil)


def leaking():
    """out_of_memory: it keeps 64 MiB a step, of the 2 GiB that it may have."""
    kept, total = [], torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction(2 * 2**30 / total)
    faulty(lambda *_: kept.append(torch.empty(2**24, device=DEVICE)), steps=60)


def too_large():
    """out_of_memory: one tensor is larger than the GPU."""
    faulty(lambda *_: torch.empty(2**40, device=DEVICE))


def stuck():
    """hang, in `wait_for_data`."""

    def wait_for_data(*_):
        time.sleep(300)

    faulty(wait_for_data)


def lone_collective():
    """collective_mismatch, in `log_mean`."""

    def log_mean(model, tokens, index):
        if index == FAULT_STEP:
            dist.all_reduce(torch.ones(1, device=DEVICE))

    faulty(log_mean)


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if torch.cuda.device_count() < WORLD:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(DEVICE)
    is_slow_to_start = "compiled" in sys.argv[1]
    timeout = datetime.timedelta(seconds=180 if is_slow_to_start else 20)
    dist.init_process_group("nccl", timeout=timeout)
    globals()[sys.argv[1]]()
    sys.stdout.write(f"RESULT {json.dumps(RESULT)}\n")
    dist.destroy_process_group()
