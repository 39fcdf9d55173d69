"""What is read from a GPU is right, comes from the rank's own GPU, and never holds up the job."""

import math
import threading
import time

import fake_gpu
import pytest
import torch
from launching import cli_json
from on_gpus import gpu_case, on_gpus
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import distlog
from distlog.integrations.torch import backward, gpu_memory, readback
from distlog.launchers import rank_end
from distlog.recording.recorder import active


def put(tensor, values):
    """After a copy from the host, the fake GPUs hand back what their memory really holds."""
    tensor.data.copy_(torch.as_tensor(values, dtype=tensor.dtype))
    return tensor


def points(outcome):
    series = cli_json("metrics", outcome.run.path)["series"]
    return {one["name"]: one["points"] for one in series}


def test_a_job_that_never_sets_its_device_gets_no_context_on_gpu_0():
    outcome = gpu_case("healthy_without_set_device", 2)
    assert [result["contexts"] for result in outcome.results] == [[0], [1]]


def test_reading_a_side_streams_tensor_makes_no_other_context():
    def job(rank):
        side, seen = torch.cuda.Stream(3), []
        with torch.cuda.device(3), torch.cuda.stream(side):
            fake_gpu.busy(0.05)
            readback.later(put(torch.empty((), device=3), 7), seen.append)
        side.synchronize()
        readback.drain()
        assert seen == [7]
        return fake_gpu.contexts()

    assert on_gpus(job, 1, backend=None).results == [[3]]


def test_memory_is_that_of_the_gpu_in_use_and_only_the_jobs_thread_asks():
    def job(rank):
        threads, ask = set(), torch.cuda.memory_stats_as_nested_dict
        torch.cuda.memory_stats_as_nested_dict = lambda device: (
            threads.add(threading.get_ident()) or ask(device)
        )
        held = torch.empty(1 << 26, dtype=torch.uint8, device=3)
        for step in range(3000):
            distlog.step(step)
            if active().snapshot and active().snapshot.cuda_allocated_bytes:
                break
            time.sleep(0.02)
        assert threads == {threading.get_ident()} and held.is_cuda
        return fake_gpu.contexts()

    outcome = on_gpus(job, 1, backend=None)
    assert outcome.results == [[3]]
    state = outcome.run.events("job.exit")[0].data["state"]
    assert state["snapshot"]["cuda_allocated_bytes"] == 1 << 26


def test_the_limit_is_that_of_the_gpu_in_use():
    def job(rank):
        fake_gpu.set_memory_limit(3, 4 << 30)
        held, memory = torch.empty(1, device=3), gpu_memory.GpuMemory()
        memory._read()
        return [memory.limit, torch.cuda.get_device_properties(held.device).total_memory]

    assert on_gpus(job, 1, backend=None).results == [[4 << 30] * 2]


def test_values_keep_their_steps_though_the_job_overwrites_them_and_never_waits():
    def job(rank):
        value = torch.empty((), dtype=torch.bfloat16, device=0)
        for step in range(70):
            distlog.step(step)
            distlog.metric("count", put(value, step))
        fake_gpu.busy(0.02, 0)
        distlog.metric("last", value)

    found = points(on_gpus(job, 1, backend=None))
    assert found["count"] == [[step, step] for step in range(70)] and len(found["last"]) == 1


def test_a_loss_that_is_divided_after_scaling_loses_the_scalers_factor():
    def job(rank):
        weight = nn.Parameter(torch.empty((), device=rank))
        scaler = torch.amp.GradScaler()
        for step in range(3):
            distlog.step(step)
            loss = put(scaler.scale(weight * 1) / 2, 24)
            put(scaler._scale, 8)
            loss.backward(torch.empty_like(loss))  # the default one takes a kernel

    assert points(on_gpus(job, 1))["loss"][-1] == [2, 3]


@pytest.mark.parametrize("fault", [fake_gpu.hang, fake_gpu.fail])
def test_the_exit_gives_a_stuck_gpu_no_work_and_keeps_what_had_arrived(fault):
    def job(rank):
        value = put(torch.empty((), device=0), 7)
        distlog.step(0)
        fake_gpu.busy(0.2, 0)
        distlog.metric("arrived", value)
        if fault is fake_gpu.hang:
            fake_gpu.hang(0)
            distlog.metric("lost", value)
        time.sleep(0.3)
        if fault is fake_gpu.fail:
            fake_gpu.fail(0)
        before = fake_gpu.counts()
        rank_end.flush()
        return sorted((fake_gpu.counts() - before).keys() - {"event_queries"})

    outcome = on_gpus(job, 1, backend=None, check=False)
    assert outcome.results == [[]] and not outcome.run.events("job.error")
    if fault is fake_gpu.hang:
        assert points(outcome).keys() == {"arrived"}


def test_a_rank_whose_weight_differs_is_named():
    def job(rank):
        model = DDP(nn.Linear(4, 2, device=rank))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        x = torch.empty(3, 4, device=rank)
        for step in range(8):
            loss = model(x).sum()
            # It runs on this thread, once the backward pass has launched its last kernel.
            bias = [1, 2 + (rank == 2 and step > 4)]
            backward.after.insert(0, lambda _, b=bias: put(model.module.bias, b))
            loss.backward()
            backward.after.pop(0)
            optimizer.step()

    [found] = on_gpus(job, 3).alarms
    assert (found.code, found.ranks) == ("replica_drift", [2])
    assert "between steps 4 and 5, first in bias" in found.summary


def test_a_nan_in_an_input_is_named():
    def job(rank):
        model, x = DDP(nn.Linear(2, 1, device=rank)), torch.empty(2, device=rank)
        for step in range(5):
            model(put(x, [1, math.nan if step == 3 else 1])).sum().backward()

    [found] = [one for one in on_gpus(job, 1).run.findings if one.code == "non_finite"]
    assert found.summary.startswith("input held NaN or infinity on rank 0 at step 3")


def test_a_fault_that_surfaces_in_a_read_back_is_the_jobs(capfd):
    def job(rank):
        fake_gpu.busy(5)
        distlog.metric("waiting", torch.empty((), device=rank))
        value = torch.empty((), device=rank)
        fake_gpu.fail(rank, fake_gpu.DEVICE_ASSERT)
        distlog.metric("late", value)
        return "went on"

    outcome = on_gpus(job, 1, check=False)
    assert outcome.results == [None] and outcome.alarms[0].code == "crash"
    assert "not affected" not in capfd.readouterr().err


def test_a_loss_is_read_on_the_stream_that_computes_it():
    def job(rank):
        weight, side, streams = nn.Parameter(torch.empty((), device=rank)), torch.cuda.Stream(), []
        on_host = readback.on_host
        readback.on_host = lambda tensor, use: (
            streams.append(torch.cuda.current_stream(rank) == side) or on_host(tensor, use)
        )
        for step in range(20):
            distlog.step(step)
            with torch.cuda.stream(side):
                loss = weight * 1
            loss.backward()  # autograd needs no wait for that stream
        return streams[:1] + streams[8:]  # a new kind of pass has its loss read once it is over

    assert on_gpus(job, 1).results == [[True] * 13]
