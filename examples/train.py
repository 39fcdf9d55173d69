"""A tiny language model under DDP. `--mistake` adds one of the faults that the guides walk through.

DISTLOG=1 torchrun --standalone --nproc-per-node 2 examples/train.py --mistake no-zero-grad
"""

import argparse
import time

import ranks
import torch
import torch.distributed as dist
from torch import nn

MISTAKES = ("bad-shard", "stuck-read", "no-zero-grad", "no-scheduler", "slow-data")
MISTAKES += ("all-padding", "keep-outputs", "varying-length")
VOCABULARY, WIDTH, BATCH_SIZE, LENGTH = 64, 64, 32, 32
WARM_UP_STEPS, FAULTY_STEP, PADDING = 20, 40, -100


def batches(steps, mistake):
    """In each sequence, a token is the one before it plus 1, 2 or 3."""
    for step in steps:
        is_faulty = step == FAULTY_STEP and dist.get_rank() == 1
        if is_faulty:
            if mistake == "bad-shard":
                raise ValueError("shard 17 is corrupt")
            if mistake == "stuck-read":
                time.sleep(3600)
        if mistake == "slow-data":
            time.sleep(0.03)
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        length = LENGTH + step % 16 if mistake == "varying-length" else LENGTH
        gaps = torch.randint(1, 4, (BATCH_SIZE, length + 1), generator=generator)
        tokens = gaps.cumsum(1) % VOCABULARY
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        if is_faulty and mistake == "all-padding":
            targets = torch.full_like(targets, PADDING)
        yield inputs, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--mistake", choices=MISTAKES)
    parser.add_argument("--save", help="write a checkpoint to this file at the end")
    parser.add_argument("--resume", help="load this checkpoint, and train for --steps more")
    args = parser.parse_args()

    device = ranks.start(timeout_seconds=20)
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY)).to(device)
    if args.mistake == "varying-length":
        model = torch.compile(model, dynamic=False, backend="eager")
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARM_UP_STEPS)
    )
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    first_step = 0
    if args.resume:
        checkpoint = torch.load(args.resume, map_location=device)
        first_step = checkpoint["step"]
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        if args.mistake != "no-scheduler":
            scheduler.load_state_dict(checkpoint["scheduler"])

    steps = range(first_step, first_step + args.steps)
    outputs = []
    for inputs, targets in batches(steps, args.mistake):
        inputs, targets = inputs.to(device), targets.to(device)
        if args.mistake != "no-zero-grad":
            optimizer.zero_grad()
        logits = model(inputs)
        nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        scheduler.step()
        if args.mistake == "keep-outputs":
            outputs.append(logits)

    if args.save and dist.get_rank() == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "step": steps.stop}, args.save)


if __name__ == "__main__":
    main()
    # After the model is gone: torch can deadlock if DDP is the last to hold a gloo group.
    dist.destroy_process_group()
