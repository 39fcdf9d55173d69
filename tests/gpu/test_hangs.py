"""On NCCL a call only enqueues, so where a host blocks says little about who is at fault."""

import queue
import time

import fake_gpu
import pytest
import torch
import torch.distributed as dist
from backends import NCCL_SETTINGS, STOP_SECONDS, on_backend
from ddp_job import batches, once, train, wait_for_data
from launching import cause, told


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


def test_a_hang_is_found_at_a_stop_although_another_rank_has_ended():
    def job(rank):
        pair = dist.new_group([1, 2])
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

    first = cause(trained(after_step, timeout=60))
    assert (first.code, first.ranks) == ("killed", [1]) and "uncorrectable ECC" in first.summary


def slow_host(step):
    time.sleep(0.08 * (dist.get_rank() == 1))
    torch.cuda.synchronize()


def slow_gpu(step):
    fake_gpu.busy(0.1 if dist.get_rank() == 1 else 0.02)
    read_loss_on_rank_zero()


def only_reads_its_loss(step):
    fake_gpu.busy(0.08)
    read_loss_on_rank_zero()


@pytest.mark.parametrize(
    ("after_step", "late"), [(slow_host, [[1]]), (slow_gpu, [[1]]), (only_reads_its_loss, [])]
)
def test_a_straggler_is_told_by_the_device(after_step, late):
    run = trained(after_step, steps=45, timeout=60)
    assert [f.ranks for f in run.findings if f.code == "straggler"] == late
