"""A lack of memory at one chosen call, which the fake GPUs cannot bring about."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.integrations.torch import readback
from distlog.testing import run_ranks


def test_running_out_of_memory_in_a_read_back_is_ours():
    def job():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        error = RuntimeError("CUDA error: out of memory, raised on purpose")
        with mock.patch.object(readback, "on_host", side_effect=error):
            model(torch.ones(2)).backward()

    assert [finding.code for finding in run_ranks(job, 1, check=False).findings] == ["incomplete"]


@pytest.mark.parametrize(("short_rank", "call"), [(0, "empty_like"), (1, "frombuffer")])
def test_gather_ends_on_every_rank_when_one_has_no_memory(short_rank, call, capfd):
    def job(rank):
        error = torch.OutOfMemoryError("CUDA out of memory")
        with mock.patch.object(
            torch, call, side_effect=error if rank == short_rank else getattr(torch, call)
        ):
            distlog.gather()
        total = torch.tensor(1)
        dist.all_reduce(total)
        assert total == 2  # the job's own collectives still pair up

    assert run_ranks(job, 2, timeout=20).findings == []
    assert "gather() did not finish: a rank had no memory" in capfd.readouterr().err
