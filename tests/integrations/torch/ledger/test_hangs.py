"""Blame goes to who did not issue the call, wherever the hosts happen to block."""

import datetime
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from backends import BACKENDS, NCCL_SETTINGS, STOP_SECONDS, on_backend
from ddp_job import DDP, Net, batches, once, train, wait_for_data
from launching import alarms, cause, cli_json, told, until

import distlog
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow
SOON = datetime.timedelta(seconds=4)


@BACKENDS
@NCCL_SETTINGS
def test_ranks_that_wait_while_the_communicator_is_made_are_victims(backend, variables):
    def job(rank):
        wait_for_data() if rank == 1 else train()

    first = cause(on_backend(backend, job, variables=variables, deadline=STOP_SECONDS))
    assert (first.code, first.ranks) == ("hang", [1]) and "in wait_for_data" in told(first)


@pytest.mark.parametrize(
    ("backend", "near_backend"),
    [
        ("gloo", "gloo"),
        *(pytest.param("nccl", near, marks=pytest.mark.gpu) for near in ("nccl", "gloo")),
    ],
)
def test_waits_are_followed_across_groups(backend, near_backend):
    def job(rank):
        near = dist.new_group([0, 1], timeout=SOON, backend=near_backend)
        far = dist.new_group([1, 2], timeout=SOON * 10)
        for step in range(80):
            once(2, wait_for_data)(step)
            for group in (far, near):
                if dist.get_rank(group) >= 0:
                    device = "cpu" if dist.get_backend(group) == "gloo" else "cuda"
                    total = torch.ones(1, device=device)
                    dist.all_reduce(total, group=group)
                    total.item()

    first = cause(on_backend(backend, job))
    assert (first.code, first.ranks) == ("hang", [2])


def test_a_rank_that_calls_two_groups_in_another_order_is_named():
    def job(rank):
        groups = [dist.new_group(timeout=SOON), dist.new_group(timeout=SOON)]
        for group in groups[::-1] if rank == 1 else groups:
            dist.all_reduce(torch.ones(2), group=group)

    first = cause(on_backend("gloo", job))
    assert (first.code, first.ranks) == ("hang", [1]) and "deadlock" in first.summary


def test_a_rank_that_left_out_a_new_group_is_named():
    def job(rank):
        if rank != 2:
            dist.new_group([0, 1])
        dist.new_group(timeout=SOON)

    first = cause(on_backend("gloo", job))
    assert (first.code, first.ranks) == ("hang", [2]) and "new_group" in told(first)


@BACKENDS
def test_a_stage_that_never_sends_is_named_at_the_end_of_the_chain(backend):
    def job(rank):
        dist.barrier()
        for step in range(80):
            if rank:
                dist.recv(torch.ones(2), rank - 1)
            once(0, wait_for_data)(step)
            if rank < 2:
                dist.send(torch.ones(2), rank + 1)

    first = cause(on_backend(backend, job))
    assert (first.code, first.ranks) == ("hang", [0])


def test_a_rank_that_polls_its_call_is_waiting_too():
    def job(rank):
        dist.barrier()
        if rank == 1:
            wait_for_data()
        work = dist.all_reduce(torch.ones(2), async_op=True)
        while not work.is_completed():
            time.sleep(0.1)
        work.wait()

    first = cause(on_backend("gloo", job))
    assert (first.code, first.ranks) == ("hang", [1])


def test_a_rank_that_comes_just_too_late_is_still_the_cause():
    def a_peer_has_timed_out():
        return any(b"Timed out" in spool.read_bytes() for spool in Path().rglob("*.jsonl"))

    wait = once(1, lambda: until(a_peer_has_timed_out))
    first = cause(on_backend("gloo", lambda rank: train(after_step=wait)))
    assert (first.code, first.ranks) == ("hang", [1])


def test_a_job_that_replays_a_graph_is_not_stalled():
    def job(rank):
        train()
        graph = type("Graph", (), {})()
        for _ in range(50):
            with pytest.raises((TypeError, AttributeError)):  # there is no GPU to replay on
                torch.cuda.CUDAGraph.replay(graph)
            time.sleep(0.1)

    assert run_ranks(job, 2, stall_seconds=3).findings == []


def test_the_stack_is_that_of_the_failure_and_not_of_an_earlier_pause():
    def job(rank):
        if rank == 1:
            time.sleep(2.5)
            wait_for_data()
        DDP(Net())

    first = cause(on_backend("gloo", job, timeout=6, stall_seconds=1))
    assert first.ranks == [1] and "in wait_for_data" in told(first)


def test_the_flight_recorder_adds_the_sizes_of_what_ddp_issued():
    run = on_backend("gloo", lambda rank: train(after_step=once(1, wait_for_data)))
    last = cli_json("collectives", run.path)["groups"][0]["calls"][-1]
    values = sum(parameter.numel() for parameter in Net().parameters())
    assert (last["op"], last["sizes"], last["returned"]) == ("all_reduce", [[values]], False)


def test_a_straggler_is_found_in_steps_of_seconds():
    def after_step(step):
        # It is late only once the samples of a step are spent.
        time.sleep(1.5 + (dist.get_rank() == 1))

    [finding] = alarms(run_ranks(lambda: train(None, batches(9), after_step=after_step), 2))
    assert (finding.code, finding.ranks) == ("straggler", [1])


def test_of_a_deadlocked_pipeline_the_stage_that_left_out_a_send_is_named():
    def job(rank):
        tensor = torch.ones(2)
        for step in range(8):
            distlog.step(step)
            if rank > 0:
                dist.recv(tensor, rank - 1)
            if rank < 3:
                dist.send(tensor, rank + 1)
                dist.recv(tensor, rank + 1)
            if rank > 0 and (rank, step) != (2, 4):
                dist.send(tensor, rank - 1)

    first = cause(on_backend("gloo", job, ranks=4))
    assert (first.code, first.ranks) == ("hang", [2])
    assert "went on to recv" in told(first) and "had called send" in told(first)


def test_of_a_deadlock_across_groups_the_rank_that_forgot_its_group_is_named():
    def job(rank):
        row = [dist.new_group(ranks, timeout=SOON) for ranks in ([0, 1], [2, 3])][rank // 2]
        column = [dist.new_group(ranks, timeout=SOON) for ranks in ([0, 2], [1, 3])][rank % 2]
        for step in range(8):
            distlog.step(step)
            dist.all_reduce(torch.ones(1), group=None if (rank, step) == (2, 4) else row)
            dist.all_reduce(torch.ones(2), group=column)

    first = cause(on_backend("gloo", job, ranks=4))
    assert (first.code, first.ranks) == ("hang", [2])
