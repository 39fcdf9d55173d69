"""A small job as it is written for srun. Its argument says what rank 1 does at step 7."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import distlog

FAULT = sys.argv[1] if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" else "nothing"

os.environ.setdefault("RANK", os.environ.get("SLURM_PROCID", ""))
os.environ.setdefault("WORLD_SIZE", os.environ.get("SLURM_NTASKS", ""))
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
os.environ.setdefault("MASTER_PORT", "29511")
if FAULT == "raises-early":
    raise FileNotFoundError("no such data set")
dist.init_process_group("gloo")


def wait_for_data():
    Path("reached").touch()
    time.sleep(300)


def wait_for_watcher():
    """It takes a moment to start, and a real job does not end in its first second."""
    while len(list(Path(os.environ["DISTLOG_DIR"]).rglob("*.memory"))) < dist.get_world_size():
        time.sleep(0.05)


for step in range(20):
    distlog.step(step)  # DDP and the optimizers take seconds to import
    if step == 7 and dist.get_rank() == int(os.environ.get("AT_FAULT", 1)):
        if FAULT == "hangs":
            wait_for_data()
        elif FAULT == "raises":
            raise ValueError("sample 4711 has no label")
        elif FAULT == "is-killed":
            wait_for_watcher()
            os.kill(os.getpid(), signal.SIGKILL)
    if step == 19 and FAULT == "leaves-at-once":
        wait_for_watcher()
        dist.barrier()
        os._exit(0)
    dist.all_reduce(torch.ones(4))
dist.barrier()
dist.destroy_process_group()
