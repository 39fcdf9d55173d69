"""Ranks that disagree, on gloo and on NCCL."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from backends import BACKENDS, SLOW_COLLECTIVE_SECONDS, on_backend
from ddp_job import DDP, Net, batches, once, samples, train
from launching import alarms, cli, cli_json, told
from torch import nn

pytestmark = pytest.mark.slow


def skipped_backward(rank):
    train(skip=once(1))
    dist.barrier()


def skipped_long_ago(rank):
    # On NCCL this keeps the hosts together, since a slow one would be a straggler.
    train(data=batches(400), skip=once(1), after_step=lambda s: s < 398 and torch.ones(1).item())
    dist.barrier()


def skipped_and_left(rank):
    train(skip=once(1))


def skipped_with_buffers(rank):
    train(DDP(Net(norm=True)), skip=once(1))


def log_mean():
    dist.all_reduce(torch.ones(1))


def lone_collective(rank):
    train(after_step=once(0, log_mean))


def lone_barrier(rank):
    train(after_step=once(1, dist.barrier))


def lone_in_accumulation(rank):
    model = DDP(Net())
    for step in range(20):
        for micro in range(2):
            model(samples(4, 100 * step + 10 * micro + rank)[0]).sum().backward()
        once(0, log_mean, step=2)(step)


def gather_shapes(rank):
    train()
    mine = torch.ones(7 if rank == 2 else 4)
    dist.all_gather([torch.empty_like(mine) for _ in range(3)], mine)
    dist.barrier()


def lone_checkpoint(rank):
    model = DDP(Net())
    with tempfile.TemporaryDirectory() as folder:
        train(model, after_step=once(0, lambda: dcp.save(model.state_dict(), checkpoint_id=folder)))


def own_root(rank):
    train(after_step=lambda step: dist.broadcast(torch.ones(2), 2 if once(2)(step) else 0))
    dist.barrier()


def in_a_subgroup(rank):
    pair = dist.new_group([1, 2], timeout=dist.distributed_c10d.timedelta(seconds=4))

    def share(step):
        if rank:
            dist.all_reduce(torch.ones(9 if once(2)(step) else 3), group=pair)

    train(after_step=share)


MISMATCHES = [
    (skipped_backward, 1, 5, ["left out all_reduce", "ddp_job.py", "barrier"]),
    (skipped_long_ago, 1, 5, ["1 call behind", "at step 399"]),
    (skipped_and_left, 1, 5, ["left out all_reduce"]),
    (skipped_with_buffers, 1, 5, ["broadcast", "all_reduce"]),
    (lone_collective, 0, 5, ["all_reduce of float32 [1]", "in log_mean", "DDP's reduction"]),
    (lone_barrier, 1, 5, ["called barrier"]),
    (lone_in_accumulation, 0, 5, ["in log_mean"]),
    (gather_shapes, 2, 19, ["all_gather of float32 [7]", "all_gather of float32 [4]"]),
    (lone_checkpoint, 0, 5, ["save of torch.distributed.checkpoint"]),
    (own_root, 2, 5, ["with root 2", "with root 0"]),
    (in_a_subgroup, 2, 5, ["the group of ranks 1-2", "In earlier steps"]),
]


@BACKENDS
@pytest.mark.parametrize(
    ("job", "rank", "step", "words"), MISMATCHES, ids=[case[0].__name__ for case in MISMATCHES]
)
def test_the_rank_that_parted_is_named_before_what_follows(backend, job, rank, step, words):
    seconds = None if job is skipped_long_ago else SLOW_COLLECTIVE_SECONDS
    first, *effects = alarms(on_backend(backend, job, collective_seconds=seconds))
    assert (first.code, first.ranks, first.step) == ("collective_mismatch", [rank], step)
    assert all(word in told(first) for word in words), told(first)
    assert all(set(effect.ranks) <= {rank} for effect in effects)


@BACKENDS
@pytest.mark.parametrize(("job", "rank"), [(lone_collective, 0), (skipped_backward, 1)])
@pytest.mark.every_torch
def test_of_two_ranks_the_one_that_left_its_pattern_is_named(backend, job, rank):
    first = on_backend(backend, job, ranks=2).findings[0]
    assert (first.code, first.ranks, first.step) == ("collective_mismatch", [rank], 5)


def test_with_no_past_to_go_by_both_sides_are_named():
    run = on_backend("gloo", lambda rank: dist.all_reduce(torch.ones(10 + 1000 * rank)), ranks=2)
    assert (run.findings[0].code, run.findings[0].ranks) == ("collective_mismatch", [0, 1])


def test_a_mismatch_that_gloo_lets_through_is_found_in_a_job_that_succeeds():
    def job(rank):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 1 else torch.float32))
        dist.barrier()

    run = on_backend("gloo", job)
    assert cli_json("show", run.path)["status"] == "succeeded"
    assert [(f.code, f.ranks) for f in alarms(run)] == [("collective_mismatch", [1])]


def test_split_sizes_that_do_not_add_up_are_named():
    def job(rank):
        for step in range(8):
            sent = [2, 5 if (rank, step) == (0, 5) else 2]
            dist.all_to_all_single(torch.empty(4), torch.ones(sum(sent)), [2, 2], sent)

    first = on_backend("gloo", job, ranks=2).findings[0]
    assert (first.code, first.ranks) == ("collective_mismatch", [0])
    assert "send 11 values in all, and expect 8" in first.summary


def test_a_send_that_is_larger_than_its_receive_is_named():
    def job(rank):
        for step in range(8):
            size = 9 if (rank, step) == (0, 5) else 4
            dist.recv(torch.ones(size), 0) if rank else dist.send(torch.ones(size), 1)
        dist.barrier()

    first = on_backend("gloo", job, ranks=2).findings[0]
    assert (first.code, first.ranks) == ("collective_mismatch", [0])
    assert "the sends from rank 0 to rank 1" in told(first)


@BACKENDS
def test_a_barrier_in_the_clean_up_after_an_error_is_no_mismatch(backend):
    def job(rank):
        try:
            train(after_step=once(1, lambda: 1 / 0))
        finally:
            dist.barrier()

    assert [(f.code, f.ranks) for f in alarms(on_backend(backend, job))] == [("crash", [1])]


def extra_layer(net):
    net.extra = nn.Linear(8, 1)


def wider_head(net):
    net.head = nn.Linear(16, 2)


def reordered(net):
    net._modules["body"] = net._modules.pop("body")


@BACKENDS
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (extra_layer, "extra.weight: only here"),
        (wider_head, "head.weight: float32 [2, 16] instead of float32 [1, 16]"),
        (lambda net: net.head.requires_grad_(False), "head.bias: frozen"),
        (reordered, "head.weight: has the position of body.0.weight"),
    ],
)
def test_a_replica_with_other_parameters_is_named(backend, change, words):
    def job(rank):
        net = Net()
        if rank == 2:
            change(net)
        train(DDP(net))

    first, *effects = alarms(on_backend(backend, job))
    assert (first.code, first.ranks) == ("model_mismatch", [2]) and words in told(first)
    assert all(set(effect.ranks) <= {2} for effect in effects)


@BACKENDS
def test_unused_parameters_get_their_names(backend):
    def job(rank):
        DDP(Net())  # another model, whose indices mean other names
        net = Net()
        net.body[0].requires_grad_(False)
        net.spare = nn.Linear(8, 1)
        train(DDP(net))

    first = on_backend(backend, job).findings[0]
    assert first.code == "crash" and "no gradient for spare.weight and spare.bias" in first.summary


@pytest.mark.every_torch
def test_collectives_lays_the_ranks_side_by_side():
    run = on_backend("gloo", gather_shapes)
    group = cli_json("collectives", run.path)["groups"][0]
    differing = [call for call in group["calls"] if call["position"] == group["differs_at"]]
    odd = [call for call in differing if call["sizes"] == [[7]]]
    assert group["ranks"] == [0, 1, 2] and [call["ranks"] for call in odd] == [[2]]
    assert (odd[0]["step"], odd[0]["op"], odd[0]["dtypes"]) == (19, "all_gather", ["float32"])
    line = gather_shapes.__code__.co_firstlineno + 3
    assert odd[0]["site"] == f"test_mismatches.py:{line} in gather_shapes"
    # DDP's check and broadcast, its new order of buckets, and one reduction in each step.
    assert group["differs_at"] == 3 + 2 + 20 + 1
    text = cli("collectives", run.path)
    assert "> 26" in text and text.index("rank 2", text.index("position")) < text.rindex(
        "ranks 0-1"
    )
