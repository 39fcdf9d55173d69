"""What only a GPU would cause, brought about without one."""

import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog.integrations.torch import readback
from distlog.testing import run_ranks


def test_the_allocator_is_asked_only_from_the_jobs_own_thread():
    def job():
        threads = []

        def stats(*device):
            threads.append(threading.get_ident())
            return {name: {"all": {"current": 7}} for name in ("allocated_bytes", "reserved_bytes")}

        torch.cuda.memory_stats_as_nested_dict, torch.cuda._initialized = stats, True
        torch.cuda.current_device = lambda: 0
        torch.cuda.get_device_properties = lambda device: mock.Mock(total_memory=80)
        recorder = distlog.recording.recorder.active()
        for step in range(1000):
            distlog.step(step)
            if recorder.snapshot and recorder.snapshot.cuda_allocated_bytes:
                break
            time.sleep(0.02)
        assert set(threads) == {threading.get_ident()}

    state = run_ranks(job, 1).events("job.exit")[0].data["state"]
    assert state["snapshot"]["cuda_allocated_bytes"] == 7


def train_with_failing_read_back(message):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    copy = mock.Mock(query=mock.Mock(side_effect=[RuntimeError(message), True, True]))
    readback._pending.append((None, copy, None, lambda value: None))
    model(torch.ones(2)).backward()


def test_a_fault_of_the_jobs_that_surfaces_in_a_read_back_is_the_jobs(capfd):
    fault = "CUDA error: device-side assert triggered"
    [finding] = run_ranks(lambda: train_with_failing_read_back(fault), 1, check=False).findings
    assert finding.code == "crash" and finding.summary.endswith(fault)
    assert "not affected" not in capfd.readouterr().err


def test_running_out_of_memory_in_a_read_back_is_ours():
    error = "CUDA error: out of memory, raised on purpose"
    run = run_ranks(lambda: train_with_failing_read_back(error), 1, check=False)
    assert [finding.code for finding in run.findings] == ["incomplete"]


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
