"""Meshes, sharded models and functional collectives, whose calls reach their group from C++."""

import datetime

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backends import STOP_SECONDS, on_backend
from ddp_job import Net, batches, once, train, wait_for_data
from launching import alarms, cause, cli_json, told
from on_gpus import on_gpus
from torch import nn
from torch.distributed._composable.fsdp import fully_shard  # its only path in torch 2.5
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode

from distlog.testing import run_ranks

pytestmark = pytest.mark.slow


def calls_of(run):
    return cli_json("collectives", run.path, "--all")["groups"][0]["calls"]


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


@pytest.mark.every_torch
def test_functional_collectives_have_their_operation_size_and_line():
    def job(rank):
        world, ones = dist.group.WORLD, torch.ones(2, 3)
        assert functional.all_reduce(ones, "sum", world).sum() == 12
        assert functional.all_gather_tensor(ones, 0, world).sum() == 12
        assert functional.reduce_scatter_tensor(ones, "sum", 0, world).sum() == 6
        assert functional.all_to_all_single(ones, None, None, world).sum() == 6
        assert functional.broadcast(ones * rank, 1, world).sum() == 6

    calls = calls_of(run_ranks(job, 2))
    assert [c["op"] for c in calls] == [
        *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
    ]
    for line, call in enumerate(calls, start=job.__code__.co_firstlineno + 2):
        assert call["site"] == f"test_meshes.py:{line} in job"
        assert (call["ranks"], call["sizes"], call["returned"]) == ([0, 1], [[2, 3]], True)


def test_one_rank_may_use_the_functional_form_of_its_peers_call():
    def job(rank):
        world, ones = dist.group.WORLD, torch.ones(2, 3)
        if rank:
            functional.all_reduce(ones, "sum", world).sum()
            functional.all_gather_tensor(ones, 0, world).sum()
            functional.reduce_scatter_tensor(ones, "sum", 0, world).sum()
            functional.all_to_all_single(ones, None, None, world).sum()
        else:
            dist.all_reduce(ones)
            dist.all_gather_into_tensor(torch.empty(4, 3), ones)
            dist.reduce_scatter_tensor(torch.empty(1, 3), ones)
            dist.all_to_all_single(torch.empty(2, 3), ones)

    assert alarms(run_ranks(job, 2)) == []


@pytest.mark.every_torch
def test_a_call_counts_once_under_a_mode_and_not_at_all_while_it_is_traced():
    def job(rank):
        def total(x):
            return functional.all_reduce(x, "sum", dist.group.WORLD) + 1

        compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(2)).tolist() == [3, 3]
        for mode in (torch.device("cpu"), FlopCounterMode(display=False)):
            with mode:
                assert total(torch.ones(2)).tolist() == [3, 3]
        total(torch.ones(2, device="meta"))

    calls = calls_of(run_ranks(job, 2))
    assert [(call["position"], call["op"]) for call in calls] == [
        (position, "all_reduce") for position in (1, 2, 3)
    ]
    assert calls[0]["site"].startswith("test_meshes.py")


def test_a_sharded_model_that_is_split_by_tensor_too_stays_quiet():
    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1), nn.Flatten(0))
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        train(fully_shard(model, mesh=mesh["data"]), batches(6, part=rank // 2))

    run = run_ranks(job, 4)
    groups = cli_json("collectives", run.path)["groups"]
    assert alarms(run) == [] and {group["differs_at"] for group in groups} == {None}
    assert "unknown" not in {call["op"] for group in groups for call in group["calls"]}


def test_a_rank_that_gathers_a_sharded_weight_alone_is_named():
    def job(rank):
        model = sharded(Net())
        train(model, after_step=once(0, lambda: model.head.weight.full_tensor().sum()))

    first = cause(on_backend("gloo", job))
    assert (first.code, first.ranks, first.step) == ("collective_mismatch", [0], 5)
    assert "full_tensor" in first.summary


def test_nobody_is_told_to_pad_what_fsdp_gathers():
    class Experts(nn.ModuleList):
        def forward(self, x, chosen):
            return self[chosen](x)

    def job(rank):
        model = sharded(Experts(sharded(nn.Linear(8, width)) for width in (3, 30)))
        model(torch.ones(1, 8), int(rank == 2))

    first = cause(on_backend("gloo", job))
    assert (first.code, first.ranks) == ("collective_mismatch", [2])
    assert "pad" not in first.advice and "same modules" in first.advice


def test_calls_from_one_line_are_told_apart_by_their_callers():
    def mean(size):
        dist.all_reduce(torch.ones(size))

    def log(size):
        mean(size)

    def evaluate():
        log(100)

    def job(rank):
        for step in range(8):
            evaluate() if (rank, step) == (1, 5) else log(1)

    first = cause(on_backend("gloo", job))
    assert (first.code, first.ranks) == ("collective_mismatch", [1])
    assert "in evaluate on rank 1" in told(first) and "in job on ranks 0,2" in told(first)
    assert "pad" not in first.advice


def test_a_send_and_a_receive_with_different_tags_are_both_named():
    def job(rank):
        (dist.irecv if rank else dist.isend)(torch.ones(8), 1 - rank, tag=1 + rank).wait()

    first = cause(on_backend("gloo", job, ranks=2))
    assert (first.code, first.ranks) == ("hang", [0, 1])
    assert "send of float32 [8] with tag 1" in told(first) and "with tag 2" in told(first)
    assert "in no collective" not in told(first)


def split_off(how, before=lambda rank: None):
    """Ranks 0 and 1 get a group. NCCL needs rank 2 for that too, since it splits their parent."""

    def job(rank):
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        dist.destroy_process_group()
        options = {"device_id": torch.device("cuda", rank), "timeout": datetime.timedelta(0, 60)}
        dist.init_process_group("nccl", store=store, rank=rank, world_size=3, **options)
        before(rank)
        group = dist.new_group([0, 1]) if how == "new" else dist.split_group(None, [[0, 1]])
        if rank < 2:
            dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        dist.barrier()

    return on_gpus(job, 3, backend="nccl", check=False, deadline=STOP_SECONDS).run


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["new", "split"])
@pytest.mark.parametrize("late", [1, 2], ids=["member", "no_member"])
def test_only_the_rank_that_stays_out_of_a_split_is_named(how, late):
    first = cause(split_off(how, lambda rank: wait_for_data() if rank == late else None))
    assert (first.code, first.ranks) == ("hang", [late]), told(first)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["new", "split"])
def test_a_split_that_leaves_a_rank_out_stays_quiet(how):
    assert alarms(split_off(how)) == []
