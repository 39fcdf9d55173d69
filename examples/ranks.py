"""Starts the process group for the examples: NCCL with a GPU for each rank, else gloo."""

import datetime
import os

import torch
import torch.distributed as dist


def start(timeout_seconds=600):
    """Returns this rank's device."""
    # Several nodes on one host, as in the demo, share its GPUs.
    one_host = os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
    here, index = ("WORLD_SIZE", "RANK") if one_host else ("LOCAL_WORLD_SIZE", "LOCAL_RANK")
    timeout = datetime.timedelta(seconds=timeout_seconds)
    if torch.cuda.device_count() < int(os.environ[here]):
        dist.init_process_group("gloo", timeout=timeout)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ[index]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", timeout=timeout)
    return device
