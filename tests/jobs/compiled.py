"""Ways to use torch.compile. Each prints its graphs, breaks and weights. None knows of distlog.

torchrun --standalone --nproc-per-node 1 compiled.py [CASE ...]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel as DDP


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.second(self.first(x).relu()).sum()


def compiled(function, **options):
    return torch.compile(function, backend="eager", **options)


def training(model, optimizer, call=None, clip=None, update=None):
    def step(x):
        optimizer.zero_grad()
        (model if call is None else call)(x).backward()
        (clip or nn.utils.clip_grad_norm_)(list(model.parameters()), 1.0)
        (update or optimizer.step)()

    return step


def scaler(model, optimizer, kind=torch.amp.GradScaler):
    scaler = kind("cpu")

    def step(x):
        scaler.scale(model(x)).backward()
        scaler.step(optimizer)
        scaler.update()

    return compiled(step)


def scaler_of_the_script(model, optimizer):
    class Scaler(torch.amp.GradScaler):
        def scale(self, outputs):
            return super().scale(outputs * 2)

    return scaler(model, optimizer, Scaler)


def ddp_of_compiled(model, optimizer):
    return training(model, optimizer, DDP(compiled(model)))


def ddp_of_fullgraph(model, optimizer):
    return training(model, optimizer, DDP(compiled(model, fullgraph=True)))


def compiled_ddp(model, optimizer):
    return training(model, optimizer, compiled(DDP(model)))


def ddp_of_compiled_in_place(model, optimizer):
    model.compile(backend="eager")
    return training(model, optimizer, DDP(model))


def ddp_compiled_in_place(model, optimizer):
    (wrapped := DDP(model)).compile(backend="eager")
    return training(model, optimizer, wrapped)


def compiled_after_training(model, optimizer):
    training(model, optimizer, DDP(model))(torch.ones(4))
    return training(model, optimizer, compiled(model, fullgraph=True))


def optimizer_step(model, optimizer):
    return training(model, optimizer, DDP(model), update=compiled(optimizer.step))


def clipping(model, optimizer):
    return training(model, optimizer, clip=compiled(nn.utils.clip_grad_norm_))


def clipping_in_a_full_graph(model, optimizer):
    def clip(weights, limit):
        return nn.utils.clip_grad_norm_(weights, limit)

    # Older versions cannot trace all of it.
    return training(model, optimizer, clip=compiled(clip, fullgraph=torch.__version__ >= "2.13"))


def whole_step(model, optimizer):
    return compiled(training(model, optimizer, DDP(model)))


def loading_and_saving(model, optimizer):
    loader = torch.utils.data.DataLoader(torch.ones(4, 4), 2)

    def epoch(x):
        for batch in loader:
            model(batch + x[0]).backward()
            optimizer.step()
        torch.save(model.state_dict(), os.devnull)

    return compiled(epoch)


CASES = [
    scaler,
    scaler_of_the_script,
    ddp_of_compiled,
    ddp_of_fullgraph,
    compiled_ddp,
    ddp_of_compiled_in_place,
    ddp_compiled_in_place,
    compiled_after_training,
    optimizer_step,
    clipping,
    clipping_in_a_full_graph,
    whole_step,
    loading_and_saving,
]


def run(case):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model = Model()
    step = case(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    for _ in range(3):
        step(torch.randn(8, 4))
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    weights = sum(weight.sum().item() for weight in model.parameters())
    counts = f"{graphs} graphs, {breaks} breaks, {counters['stats']['calls_captured']} operations"
    os.write(1, f"RESULT {case.__name__}: {counts}, weights {weights.hex()}\n".encode())


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for case in CASES:
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            run(case)
    dist.destroy_process_group()
