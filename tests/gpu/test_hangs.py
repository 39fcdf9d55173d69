"""On NCCL a call only enqueues, so where a host blocks says little about who is at fault."""

import datetime
import queue
import threading
import time
from pathlib import Path

import fake_gpu
import pytest
import torch
import torch.distributed as dist
from backends import NCCL_SETTINGS, STOP_SECONDS, on_backend
from ddp_job import WIDTH, Net, batches, once, replicated, train, wait_for_data
from launching import cause, told
from on_gpus import on_gpus


def read_loss_on_rank_zero():
    """This waits for the device, as `.item()` does."""
    if dist.get_rank() == 0:
        torch.cuda.synchronize()


def trained(after_step, steps=80, **options):
    return on_backend(
        "nccl", lambda rank: train(None, batches(steps), after_step=after_step), **options
    )


@NCCL_SETTINGS
def test_a_rank_that_reads_its_loss_is_behind_and_not_to_blame(variables):
    def after_step(step):
        read_loss_on_rank_zero()
        once(1, wait_for_data)(step)

    first = cause(trained(after_step, variables=variables, deadline=STOP_SECONDS))
    assert (first.code, first.ranks, first.step) == ("hang", [1], 6)
    assert "in wait_for_data" in told(first)


@NCCL_SETTINGS
def test_a_gpu_that_hangs_does_not_put_the_blame_on_the_rank_that_reads_its_loss(variables):
    def after_step(step):
        once(2, fake_gpu.hang)(step)
        read_loss_on_rank_zero()

    first = cause(trained(after_step, variables=variables, deadline=STOP_SECONDS))
    assert first.code == "hang" and first.ranks in ([], [2])


@NCCL_SETTINGS
def test_a_rank_at_its_queue_does_not_pass_as_waiting_for_its_gpu(variables):
    def after_step(step):
        once(1, lambda: queue.Queue().get().to("cuda"))(step)
        torch.ones(1).item()

    first = cause(trained(after_step, variables=variables, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [1])


def test_with_no_flight_recorder_a_rank_at_item_is_not_blamed_for_a_gpu_that_hangs():
    def after_step(step):
        once(2, fake_gpu.hang)(step)
        if dist.get_rank() == 0:
            torch.ones(1).item()

    variables = {"TORCH_FR_BUFFER_SIZE": "0"}
    first = cause(trained(after_step, variables=variables, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [])


@NCCL_SETTINGS
def test_a_rank_that_sleeps_on_a_line_of_the_script_is_named(variables):
    def after_step(step):
        read_loss_on_rank_zero()
        once(1, lambda: time.sleep(300))(step)

    first = cause(trained(after_step, variables=variables, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [1])


def test_with_no_flight_recorder_a_rank_that_sleeps_between_looks_at_its_gpu_is_not_blamed():
    def after_step(step):
        once(2, fake_gpu.hang)(step)
        while dist.get_rank() == 0 and not torch.cuda.current_stream().query():
            time.sleep(0.05)

    variables = {"TORCH_FR_BUFFER_SIZE": "0"}
    first = cause(trained(after_step, variables=variables, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [])


def test_a_rank_that_waits_for_a_receive_at_item_is_seen_to_wait():
    """The receive's number is far below that of the last collective."""

    def job(rank):
        for step in range(20):
            if rank == 0 and step in (0, 9):
                dist.recv(torch.ones(2), 1)
                torch.ones(1).item()
            elif rank == 1 and step in (0, 9):
                once(1, wait_for_data, step=9)(step)
                dist.send(torch.ones(2), 0)
            dist.all_reduce(torch.ones(2))

    run = on_backend("nccl", job, deadline=STOP_SECONDS)
    assert (cause(run).code, cause(run).ranks) == ("hang", [1])
    # A slow start may be a standstill too.
    *_, stood = (event.data for event in run.events("job.overdue") if event.data["rank"] == 0)
    assert stood["state"]["snapshot"]["waiting"]


def test_a_rank_at_item_is_not_blamed_where_only_a_later_group_is_nccls():
    def job(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(backend="nccl", timeout=datetime.timedelta(seconds=4))
        for step in range(20):
            once(2, fake_gpu.hang)(step)
            dist.all_reduce(torch.ones(2, device="cuda"), group=group)
            if rank == 0:
                torch.ones(1, device="cuda").item()
        torch.cuda.synchronize()

    first = cause(on_gpus(job, 3, backend=None, check=False, deadline=STOP_SECONDS).run)
    assert (first.code, first.ranks) == ("hang", [])


def save_slowly(model):
    threading.Event().wait(6.5)


def evaluate_alone(model):
    for _ in range(65):
        with torch.no_grad():
            model.module(torch.ones(1, WIDTH))
        time.sleep(0.1)


@pytest.mark.parametrize("delay", [save_slowly, evaluate_alone])
def test_a_rank_that_comes_between_the_timeout_and_the_abort_is_named(delay):
    def job(rank):
        model = replicated(Net())

        def after_step(step):
            once(1, lambda: delay(model))(step)
            time.sleep(0.2)
            torch.ones(1).item()

        train(model, batches(80), after_step=after_step)

    # The older backend then aborts 6 s after the timeout of 4 s.
    variables = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1500"}
    first = cause(on_backend("nccl", job, variables=variables))
    assert (first.code, first.ranks, first.step) == ("hang", [1], 6)
    assert delay is evaluate_alone or "in save_slowly" in told(first)


def test_on_rocm_a_hang_is_found_without_nccls_dump():
    def dump(*args):
        Path("dumped").touch()
        return b"{}"

    def job(rank):
        dist.barrier()
        torch.version.hip = "7.0"
        torch._C._distributed_c10d._dump_nccl_trace_json = dump
        train(None, batches(80), after_step=once(1, wait_for_data))

    first = cause(on_backend("nccl", job, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [1]) and not Path("dumped").exists()


def test_a_hang_is_found_at_a_stop_although_another_rank_has_ended():
    def job(rank):
        pair = dist.new_group([1, 2])
        if rank:
            dist.all_reduce(torch.ones(2), group=pair)
        dist.barrier()  # the pair meets through rank 0's store, which ends with that rank
        for step in range(8 if rank else 0):
            once(2, wait_for_data)(step)
            dist.all_reduce(torch.ones(2), group=pair)

    first = cause(on_backend("nccl", job, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [2])


def test_an_abort_that_is_no_timeout_keeps_its_message(capfd):
    def after_step(step):
        # The watchdog meets the error first, as it looks at an all_reduce that is still waiting.
        once(1, lambda: fake_gpu.busy(60), step=4)(step)
        once(1, fake_gpu.fail)(step)
        once(1, wait_for_data)(step)

    fault, death = trained(after_step, timeout=60).findings[:2]
    assert (fault.code, fault.ranks) == ("hardware_fault", [1])
    assert (death.code, death.ranks) == ("killed", [1]) and "uncorrectable ECC" in death.summary


def slow_host(step):
    time.sleep(0.16 * (dist.get_rank() == 1))
    torch.cuda.synchronize()


def slow_gpu(step):
    fake_gpu.busy(0.2 if dist.get_rank() == 1 else 0.04)
    read_loss_on_rank_zero()


def only_reads_its_loss(step):
    fake_gpu.busy(0.16)
    read_loss_on_rank_zero()


@pytest.mark.parametrize(
    ("after_step", "late"), [(slow_host, [[1]]), (slow_gpu, [[1]]), (only_reads_its_loss, [])]
)
def test_a_straggler_is_told_by_the_device(after_step, late):
    run = trained(after_step, steps=45, timeout=60)
    assert [f.ranks for f in run.findings if f.code == "straggler"] == late
