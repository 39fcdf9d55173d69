"""Jobs whose ranks rightly differ get no finding, and the ledger changes nothing in a job."""

import contextlib
import gc
import re
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from backends import SLOW_COLLECTIVE_SECONDS, on_backend
from cores import BOTH_CORES, NEEDS_C
from ddp_job import DDP, Net, batches, once, samples, train
from launching import BIN, alarms, cli, cli_json, until
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import distlog
from distlog.testing import run_ranks


def joined(rank):
    model = DDP(Net(norm=True), find_unused_parameters=True)
    for _ in range(2):
        with model.join():
            train(model, batches(4 + 3 * rank))


def uneven_accumulation(rank):
    model = DDP(Net())
    for step in range(10):
        for micro in range(1 + rank):
            with model.no_sync() if micro < rank else contextlib.nullcontext():
                model(samples(4, 100 * step + 10 * micro + rank)[0]).sum().backward()


def stages(rank):
    for _ in range(12):
        if rank:
            dist.recv(torch.ones(2, 3), rank - 1)
        time.sleep(0.05 * (rank == 1))
        if rank < 2:
            dist.send(torch.ones(6), rank + 1)
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        dist.all_reduce(torch.ones(1))


def subgroups(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    model = torch.nn.Linear(8, 1) if rank == 2 else Net()
    model = DDP(model, process_group=groups[rank // 2])
    for x, _ in batches(5 + 10 * (rank // 2)):
        model(x).sum().backward()
    dist.barrier()


def rank_zero_work(rank):
    def evaluate(step):
        if step % 5 == 4 and rank == 0:
            dist.broadcast(torch.ones(1, 1), 0)
        elif step % 5 == 4:
            dist.broadcast(torch.zeros(1), 0)

    train(after_step=evaluate)


def objects_and_splits(rank):
    dist.all_gather_object([None] * 3, "x" * 100 * rank)
    dist.gather_object("x" * rank, [None] * 3 if rank == 0 else None)
    dist.scatter_object_list([None], ["a", "bb", "ccc"] if rank == 0 else None)
    dist.broadcast_object_list([rank])
    dist.all_to_all_single(torch.empty(3), torch.ones(3 * rank), [0, 1, 2], [rank] * 3)
    dist.monitored_barrier()
    dist.send(torch.ones(1), 0) if rank else [dist.recv(torch.ones(1)) for _ in range(2)]
    dist.reduce(torch.ones(2), 1)


def hooked(rank):
    for state, hook in (
        (None, default_hooks.fp16_compress_hook),
        (powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook),
    ):
        model = DDP(Net())
        model.register_comm_hook(state, hook)  # DDP allows one, so distlog has taken none
        train(model)


JOBS = [joined, uneven_accumulation, stages, subgroups, rank_zero_work, objects_and_splits, hooked]


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.every_torch
def test_ranks_that_rightly_differ_stay_quiet(job):
    run = run_ranks(job, 3)
    assert alarms(run) == []
    assert {group["differs_at"] for group in cli_json("collectives", run.path)["groups"]} == {None}


def test_a_rank_that_is_behind_in_a_running_job_may_yet_catch_up():
    def shown_once_behind():
        text = subprocess.check_output([BIN / "distlog", "collectives", "runs"], text=True)
        return "(not issued)" in text and text

    def job(rank):
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            assert "still running" in until(shown_once_behind)
        dist.all_reduce(torch.ones(1))

    run = run_ranks(job, 2, dir="runs")
    assert "The ranks' calls agree." in cli("collectives", run.path)


@pytest.mark.gpu
@pytest.mark.parametrize("job", [uneven_accumulation, stages, subgroups, rank_zero_work])
def test_they_stay_quiet_where_calls_only_enqueue(job):
    run = on_backend("nccl", job, timeout=60, collective_seconds=SLOW_COLLECTIVE_SECONDS)
    assert alarms(run) == []


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_later_crash_in_such_a_job_is_only_a_crash(job):
    def crashing(rank):
        job(rank)
        train(after_step=once(1, lambda: 1 / 0))

    found = alarms(run_ranks(crashing, 3, check=False))
    assert [(finding.code, finding.ranks) for finding in found] == [("crash", [1])]


@pytest.mark.every_torch
def test_positions_agree_though_gloo_counts_sends(language):
    def job(rank):
        for _ in range(3):
            if rank < 2:
                dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        dist.monitored_barrier()
        dist.all_reduce(torch.ones(2, 3, dtype=torch.int64))

    run = run_ranks(job, 3)
    assert re.search(f"hot core +in {language}\n", cli("show", run.path))
    world = cli_json("collectives", run.path)["groups"][0]
    calls = [
        (c["position"], c["op"], c["ranks"], c["sizes"], c["returned"]) for c in world["calls"]
    ]
    assert calls == [
        (1, "monitored_barrier", [0, 1, 2], [], True),
        (2, "all_reduce", [0, 1, 2], [[2, 3]], True),
    ]


@BOTH_CORES
def test_no_tensor_and_no_group_is_held():
    def job(rank):
        group, tensor = dist.new_group(), torch.ones(2)
        for _ in range(2):  # the first call from a line takes another way
            dist.all_reduce(tensor, group=group)
        dist.barrier()
        held = weakref.ref(group), weakref.ref(tensor)
        dist.destroy_process_group(group)
        del group, tensor
        gc.collect()
        assert [ref() for ref in held] == [None, None]

    assert run_ranks(job, 2).findings == []


@BOTH_CORES
def test_bad_arguments_get_torchs_own_error():
    def job(rank):
        for arguments in ((), (None,), ([],), ("x", 1, 2)):
            with pytest.raises((TypeError, ValueError, RuntimeError, IndexError)):
                dist.group.WORLD.broadcast(*arguments)

    assert run_ranks(job, 1).findings == []


def test_a_backend_in_python_may_leave_methods_to_its_base():
    class Partial(dist.ProcessGroup):
        def broadcast(self, *args):
            return super().broadcast(*args)

    def job(rank):
        for call in (Partial(0, 1).allreduce, Partial(0, 1).broadcast):
            options = (
                dist.AllreduceOptions if call.__name__ == "allreduce" else dist.BroadcastOptions
            )
            with pytest.raises(RuntimeError) as raised:
                call([torch.ones(1)], options())
            assert not isinstance(raised.value, RecursionError)

    assert run_ranks(job, 1).findings == []


@pytest.mark.slow
@pytest.mark.every_torch
@BOTH_CORES
def test_compiled_code_gets_no_graph_break_and_its_calls_are_counted():
    def job(rank):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        @torch.compile(backend=backend, fullgraph=True)
        def whole(x):
            dist.all_reduce(x)
            return x * 2

        @torch.compile(backend=backend)
        def broken(x):
            x = x + 1
            dist.barrier()
            return x * 2

        assert whole(torch.ones(2)).tolist() == [4, 4] and len(graphs) == 1
        assert broken(torch.ones(2)).tolist() == [4, 4] and len(graphs) == 3

    calls = cli_json("collectives", run_ranks(job, 2).path)["groups"][0]["calls"]
    assert [(call["position"], call["op"]) for call in calls] == [(1, "all_reduce"), (2, "barrier")]


@pytest.mark.slow
@pytest.mark.every_torch
def test_dynamo_sees_the_same_frames_around_a_collective_and_its_wait():
    def job():
        @torch.compile(backend="eager")
        def step(x):
            work = dist.all_reduce(x + 1, async_op=True)
            x = x * 2
            work.wait()
            return x - 1

        assert [step(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1]] * 2
        counters = torch._dynamo.utils.counters
        # Before torch 2.7 Dynamo also looks at what describes a new call site, and finds no graph.
        frames = counters["frames"] if torch.__version__ >= "2.7" else {}
        breaks = counters["graph_break"].total()
        distlog.event("dynamo", **frames, **counters["stats"], breaks=breaks)

    recorded, plain = run_ranks(job, 1), run_ranks(job, 1, disable="torch.ledger")
    assert recorded.events("dynamo")[0].data == plain.events("dynamo")[0].data
    assert len(cli_json("collectives", recorded.path)["groups"][0]["calls"]) == 2


@NEEDS_C
@pytest.mark.every_torch
def test_a_usual_collective_and_its_wait_run_no_python_of_ours():
    def job():
        group, tensors, called = dist.group.WORLD, [torch.ones(2)], []
        gc.disable()  # a collection may run Python that earlier tests have left
        for _ in range(2):  # the first call's line is new
            called.clear()
            sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
            group.allreduce(tensors).wait()
            sys.setprofile(None)
        assert called == []

    assert len(cli_json("collectives", run_ranks(job, 1).path)["groups"][0]["calls"]) == 2
