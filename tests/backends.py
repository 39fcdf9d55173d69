"""Runs one job on gloo, or on NCCL and the fake GPUs, for tests that hold on both."""

import datetime
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from on_gpus import on_gpus

from distlog.testing import run_ranks

BACKENDS = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
NCCL_SETTINGS = pytest.mark.parametrize(
    "variables",
    [{}, {"TORCH_FR_BUFFER_SIZE": "0"}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}],
    ids=["default", "no_flight_recorder", "blocking_wait"],
)
# Nothing ends a wait for a communicator, nor one for the device if a blocking wait has turned the
# watchdog off. Where the watchdog does abort a job, it has done so after this long a standstill.
STOP_SECONDS = 12
# No value changes on a fake GPU, so what these record would only give false alarms.
_READ_VALUES = "torch.weights,torch.batches"
# With no work on the GPUs, they all wait for whichever host is slowest, which is then a straggler.
# So jobs that make many steps get collectives that outlast a busy host's step.
SLOW_COLLECTIVE_SECONDS = 0.08


def on_backend(
    backend,
    function,
    ranks=3,
    timeout=4,
    variables=(),
    deadline=40,
    collective_seconds=None,
    **options,
):
    """Runs `function(rank)` in a default group that times out soon, and returns the run.

    On NCCL, the tensors and models that the function makes are on the rank's GPU. Some
    hangs never time out there, so a job that stands still for `deadline` seconds is stopped.
    """

    def on_gloo(rank, size):
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        dist.barrier()
        dist.destroy_process_group()
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
        function(rank)
        dist.destroy_process_group()

    def on_nccl(rank):
        import fake_gpu

        if collective_seconds:
            fake_gpu.set_collective_seconds(collective_seconds)
        # set_default_device would send each collective through a mode of torch functions.
        with warnings.catch_warnings(action="ignore"):
            torch.set_default_tensor_type(torch.cuda.FloatTensor)
        function(rank)

    with mock.patch.dict(os.environ, variables):
        if backend == "gloo":
            return run_ranks(on_gloo, ranks, check=False, **options)
        options |= {"backend": backend, "timeout": timeout, "disable": _READ_VALUES}
        return on_gpus(on_nccl, ranks, check=False, deadline=deadline, **options).run
