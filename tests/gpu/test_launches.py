"""Recording launches few kernels, syncs nothing and takes little of a GPU's memory."""

import fake_gpu
import pytest
import torch
from on_gpus import gpu_case, on_gpus
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

MIB = 1 << 20


def on_and_off(job):
    return [on_gpus(job, 1, recorded=recorded).results[0] for recorded in (True, False)]


def assert_few_more(on, off):
    assert off["launches"] <= on["launches"] < 1.05 * off["launches"]
    assert (on["syncs"], on["blocking_copies"]) == (off["syncs"], off["blocking_copies"])


def test_a_model_of_120_weights_gets_few_more_kernels():
    on, off = (gpu_case("healthy_launch_count", 2, recorded=flag) for flag in (True, False))
    assert_few_more(on.results[1], off.results[1])


@pytest.mark.parametrize(
    ("layers", "width", "extras"),
    [
        (1, 8, ""),
        (1, 8, "clip scale"),
        (5, 8, "clip"),
        (4, 400, ""),
        (1, 2048, ""),
        (6, 1024, "scale"),
        (150, 128, ""),
    ],
)
def test_any_model_gets_few_more_kernels_and_no_sync(layers, width, extras):
    def job(rank):
        model = DDP(nn.Sequential(*(nn.Linear(width, width, device=rank) for _ in range(layers))))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(enabled="scale" in extras)
        x, before = torch.empty(8, width, device=rank), fake_gpu.counts()
        for _ in range(40):
            optimizer.zero_grad()
            (scaler.scale(model(x).sum()) / 2).backward()
            if "clip" in extras:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        made = fake_gpu.counts() - before
        return {name: made[name] for name in ("launches", "syncs", "blocking_copies")}

    assert_few_more(*on_and_off(job))


def test_following_an_accumulation_syncs_nothing():
    def job(rank):
        model = DDP(nn.Linear(64, 64, device=rank))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        x, before = torch.empty(8, 64, device=rank), fake_gpu.counts()
        for index in range(120):
            model(x).sum().backward()
            if index % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
        made = fake_gpu.counts() - before
        return {name: made[name] for name in ("launches", "syncs", "blocking_copies")}

    assert_few_more(*on_and_off(job))


def awkward_tensors(device):
    """Each stands for 64 MiB or more."""

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device=device)

    return [
        empty(1 << 25),
        empty(1 << 25, dtype=torch.float16),
        empty(1 << 25, dtype=torch.bfloat16),
        empty(1 << 24, dtype=torch.float64),
        empty(1 << 26, dtype=torch.float8_e4m3fn),
        empty(1 << 26, dtype=torch.int8),
        empty(1, 2048, 2048).expand(32, 2048, 2048),
        empty(8192, 8192, dtype=torch.bfloat16)[:, :5000],
        empty(64, 64, 64, 64).permute(0, 3, 1, 2),
    ]


class Passing(nn.Module):
    """Returns its first input, and allocates next to nothing."""

    def __init__(self, device, frozen=()):
        super().__init__()
        self.trained = nn.Parameter(torch.empty(1, device=device))
        self.frozen = nn.ParameterList(nn.Parameter(t, requires_grad=False) for t in frozen)

    def forward(self, tensor):
        return tensor


@pytest.mark.parametrize("role", ["weights", "inputs and outputs"])
def test_no_kind_of_tensor_is_copied_whole(role):
    def job(rank):
        tensors = awkward_tensors(rank)
        net = Passing(rank, tensors if role == "weights" else ())
        model = DDP(net, init_sync=False)
        optimizer = torch.optim.SGD([net.trained], lr=0.01)
        for tensor in [net.trained] * 3 if role == "weights" else tensors:
            model(tensor)
            net.trained.sum().backward()
            optimizer.step()
        return [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]

    on = on_gpus(job, 1, disable="torch.batches")
    off = on_gpus(job, 1, recorded=False)
    assert on.run.events("torch.checksums")
    for with_distlog, without in zip(on.results[0], off.results[0], strict=True):
        assert with_distlog - without <= 4 * MIB


def test_a_save_and_a_resume_get_no_sync_and_little_memory():
    def job(rank):
        layers = nn.Sequential(*(nn.Linear(1024, 1024, device=rank) for _ in range(6)))
        # Else DDP rebuilds its buckets, and the peak depends on when NCCL lets go of the old ones.
        model = DDP(layers, find_unused_parameters=True, init_sync=False)
        optimizer = torch.optim.Adam(model.parameters())
        x, before = torch.empty(8, 1024, device=rank), fake_gpu.counts()
        torch.save(model.state_dict(), "first.pt")
        model.load_state_dict(torch.load("first.pt"))
        for step in range(40):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            if step % 20 == 19:
                torch.save(model.state_dict(), "last.pt")
        made = fake_gpu.counts() - before
        counts = {name: made[name] for name in ("launches", "syncs", "blocking_copies")}
        return counts | {"reserved": torch.cuda.max_memory_reserved()}

    on, off = (on_gpus(job, 1, recorded=recorded) for recorded in (True, False))
    assert_few_more(on.results[0], off.results[0])
    assert on.results[0]["reserved"] - off.results[0]["reserved"] <= 16 * MIB
    states = [event.data["op"] for event in on.run.events("torch.training_state")]
    assert states == ["load", "save", "after_save", "save"]
