"""Trains under DeepSpeed's ZeRO stage 2 with accumulation, and prints the engine's own figures."""

import json
import sys

import deepspeed
import torch
from torch import nn

WORDS, ROWS, LENGTH, PASSES, STEPS = 50, 8, 12, 2, 15

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(WORDS, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, WORDS))
parameters = sum(weight.numel() for weight in model.parameters())
config = {
    "train_micro_batch_size_per_gpu": ROWS,
    "gradient_accumulation_steps": PASSES,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

torch.manual_seed(engine.global_rank + 1)
losses = torch.zeros(STEPS, PASSES)
for step in range(STEPS):
    for number in range(PASSES):
        ids = torch.randint(WORDS, (ROWS, LENGTH))
        loss = nn.functional.cross_entropy(engine(ids).flatten(0, 1), (ids.flatten() + 1) % WORDS)
        engine.backward(loss)
        engine.step()
        losses[step, number] = loss.detach()

torch.distributed.all_reduce(losses)
if engine.global_rank == 0:
    figures = {
        "steps": engine.global_steps,
        "losses": (losses.mean(dim=1) / engine.world_size).tolist(),
        "parameters": parameters,
        "samples": engine.train_batch_size(),
        "tokens": engine.train_batch_size() * LENGTH,
    }
    print("figures", json.dumps(figures))
