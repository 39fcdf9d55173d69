"""Plain DDP jobs that each go wrong in one way. None knows of distlog.

    torchrun --standalone --nproc-per-node 3 ddp_faults.py CASE [STEP]

The fault comes at STEP (default 3), on rank 1 unless the case says otherwise.
"""

import ctypes
import datetime
import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FAULT_STEP = int(sys.argv[2]) if len(sys.argv) > 2 else 3
RANK = int(os.environ["RANK"])
TIMEOUT = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 60)))


def train(before_step=lambda step: None, steps=FAULT_STEP + 5, batches=None, layer=None):
    layers = nn.Sequential(nn.Linear(4, 4), layer or nn.ReLU(), nn.Linear(4, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    dist.barrier()  # the short timeout must not strike while a busy host starts the ranks
    dist.distributed_c10d._set_pg_timeout(TIMEOUT)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches or torch.rand(steps, 2, 4) + RANK):
        before_step(step)
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    print(f"rank {RANK} is done", flush=True)


def at_fault(action, ranks=(1,)):
    return lambda step: action() if step == FAULT_STEP and RANK in ranks else None


def fail():
    raise ValueError(f"bad record on rank {RANK}")


def signal_self(number):
    return lambda: os.kill(os.getpid(), number)


def wait_for_a_lock():
    Path(f"stuck-{RANK}").touch()
    threading.Event().wait(300)


def healthy():
    train(lambda step: time.sleep(0.02), steps=60)


def exception():
    train(at_fault(fail))


def chained():
    def load():
        try:
            {}["user_id"]
        except KeyError as error:
            raise RuntimeError("cannot build the batch") from error

    train(at_fault(load))


def all_ranks():
    train(at_fault(fail, range(100)))


def before_init():
    """The module's last lines raise."""
    train()


def in_thread():
    """The producer dies, so its rank waits for a batch and the others time out."""
    ready = queue.Queue(1)

    def produce():
        for step in range(100):
            at_fault(fail)(step)
            ready.put(torch.ones(2, 4))

    threading.Thread(target=produce, name="producer", daemon=True).start()
    train(batches=iter(ready.get, None))


def harmless_thread():
    train(at_fault(lambda: threading.Thread(target=fail, name="metrics").start()))


class Records(torch.utils.data.Dataset):
    def __init__(self, action):
        self.check = at_fault(action)

    def __len__(self):
        return FAULT_STEP + 5

    def __getitem__(self, index):
        self.check(index)
        return torch.ones(4)


def in_loader():
    train(batches=torch.utils.data.DataLoader(Records(fail), num_workers=1))


def loader_killed():
    """The worker dies once its earlier batches are fetched, or a fetch might fail in its place."""
    fetched = multiprocessing.Event()
    records = Records(lambda: fetched.wait() and signal_self(signal.SIGKILL)())

    def batches():
        for step, batch in enumerate(torch.utils.data.DataLoader(records, num_workers=1)):
            yield batch
            at_fault(fetched.set)(step + 1)

    train(batches=batches())


def finally_barrier():
    """Rank 1 sits in the barrier with its error unprinted, until all time out."""
    try:
        train(at_fault(fail))
    finally:
        dist.barrier()


def slow_cleanup():
    try:
        train(at_fault(fail))
    finally:
        dist.destroy_process_group()
        time.sleep(60 * (RANK == 1))


def caught_then_exit():
    try:
        train(at_fault(fail))
    except ValueError:
        sys.exit(1)


def all_catch_and_exit():
    """Every rank exits with code 1, also those that only lost their peer."""
    try:
        train(at_fault(fail))
    except Exception:
        os._exit(1)


def logs_and_returns():
    def main():
        try:
            train(at_fault(fail))
        except Exception:
            logging.exception("training failed")
            return 1

    raise SystemExit(main())


def trains_in_except():
    try:
        open("no-such-checkpoint").close()
    except FileNotFoundError:
        train(lambda step: at_fault(fail)(step) or time.sleep(0.5))


def never_sends():
    train()
    group = dist.new_group(timeout=TIMEOUT)
    wait_for_a_lock() if RANK == 1 else dist.recv(torch.ones(1), src=1, group=group)


def handled():
    """A retry that takes a while, and works."""

    def retry():
        try:
            fail()
        except ValueError:
            time.sleep(1.5)

    train(at_fault(retry))


def sys_exit():
    train(at_fault(lambda: sys.exit(3)))


def exit_message():
    train(at_fault(lambda: sys.exit("no checkpoint at /data/last")))


def os_exit():
    train(at_fault(lambda: os._exit(7)))


def leaves_early():
    samples = torch.rand(FAULT_STEP + 5 * (RANK != 1), 2, 4) + RANK
    train(batches=torch.utils.data.DataLoader(samples, batch_size=None))


def sigkill():
    train(at_fault(signal_self(signal.SIGKILL)))


def sigterm():
    train(at_fault(signal_self(signal.SIGTERM)))


def segfault():
    train(at_fault(lambda: ctypes.string_at(0)))


def abort():
    train(at_fault(os.abort))


def sigstop():
    train(at_fault(signal_self(signal.SIGSTOP)))


def stuck():
    train(at_fault(wait_for_a_lock))


def uneven_data():
    samples = torch.rand(FAULT_STEP + 5 * (RANK != 1), 2, 4) + RANK
    train(batches=torch.utils.data.DataLoader(samples, batch_size=None))
    dist.barrier()


def pause():
    """Rank 1 writes a checkpoint until the file `go` appears."""

    def checkpoint():
        while not Path("go").exists():
            time.sleep(0.05)

    train(at_fault(checkpoint))


def endless():
    def step_slowly(step):
        time.sleep(0.02)
        if step == FAULT_STEP:
            Path(f"training-{RANK}").touch()

    train(step_slowly, steps=10_000)


def late_loader():
    train(lambda step: time.sleep(0.4 * (RANK == 1)), steps=12)


class Late(nn.Module):
    def forward(self, hidden):
        time.sleep(0.4 * (RANK == 1))
        return hidden


def late_layer():
    train(steps=12, layer=Late())


if __name__ == "__main__":
    torch.manual_seed(0)
    if (sys.argv[1], RANK) == ("before_init", 1):
        fail()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if torch.__version__ < "2.11":  # gloo ignores a timeout that is set later
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        size = dist.get_world_size()
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=size, timeout=TIMEOUT)
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
