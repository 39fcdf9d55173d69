"""A DDP job with a common mistake: only rank 0 averages its loss for the log.

DISTLOG=1 torchrun --standalone --nproc-per-node 3 examples/mismatch.py
"""

import ranks
import torch
import torch.distributed as dist


def log_mean(step, loss):
    dist.all_reduce(loss)
    print(f"step {step}: loss {loss.item() / dist.get_world_size():.4f}")


def main():
    device = ranks.start(timeout_seconds=10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100):
        optimizer.zero_grad()
        loss = model(torch.randn(64, 32, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        if step == 40 and dist.get_rank() == 0:
            log_mean(step, loss.detach())


if __name__ == "__main__":
    main()
