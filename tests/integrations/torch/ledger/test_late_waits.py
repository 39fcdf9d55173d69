"""A call's state goes into its own slot of the ring, however late the call returns."""

import datetime
import threading

import pytest
import torch
import torch.distributed as dist
from launching import cli_json

from distlog.store.ring import SLOTS
from distlog.testing import run_ranks


def issue():
    return dist.all_reduce(torch.ones(1), async_op=True)


def returned(run):
    """Whether each call that the ledgers still hold of the default group has returned."""
    calls = cli_json("collectives", run.path, "--all")["groups"][0]["calls"]
    return [call["returned"] for call in calls]


def test_a_wait_for_a_call_that_has_left_the_ring_marks_no_other():
    def job():
        first = issue()
        for _ in range(SLOTS - 1):
            dist.all_reduce(torch.ones(1))
        last = issue()  # in the slot of the first
        first.wait()
        last.get_future().wait()

    assert returned(run_ranks(job, 1)) == [True] * (SLOTS - 1) + [False]


def test_every_call_that_is_still_in_the_ring_is_marked_by_its_wait():
    def job():
        for work in [issue() for _ in range(2 * SLOTS + 10)]:
            work.wait()

    assert returned(run_ranks(job, 1)) == [True] * SLOTS


def test_a_handle_at_the_address_of_a_freed_one_marks_nothing():
    def job():
        done = torch.futures.Future()
        done.set_result([torch.ones(1)])
        works = [issue() for _ in range(50)]
        addresses = set(map(id, works))
        works[-1].get_future().wait()
        del works
        others = [torch._C._distributed_c10d._create_work_from_future(done) for _ in range(500)]
        assert addresses & set(map(id, others))
        for work in others:
            work.wait()

    assert returned(run_ranks(job, 1)) == [False] * 50


def test_a_call_that_returns_after_another_thread_has_gone_round_the_ring_marks_no_other():
    inside, may_return = threading.Event(), threading.Event()

    class Slow(dist.Work):
        def wait(self, *timeout):
            inside.set()
            return may_return.wait()

    class Backend(dist.ProcessGroup):
        def allreduce(self, tensors, options):
            return Slow()

        def getBackendName(self):
            return "slow"

    def job():
        group = Backend(0, 1)
        dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0}
        Backend.group_name = "slow"
        waiting = threading.Thread(target=group.allreduce([torch.ones(1)], None).wait)
        waiting.start()
        inside.wait()
        works = [issue() for _ in range(SLOTS)]
        may_return.set()
        waiting.join()
        works[-1].get_future().wait()

    assert returned(run_ranks(job, 1)) == [False] * SLOTS


def test_a_wait_that_succeeds_after_one_that_timed_out_marks_its_call(tmp_path):
    def job(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        if rank == 1:
            store.wait(["timed out"])
        work = issue()
        if rank == 0:
            with pytest.raises(RuntimeError):
                work.wait(datetime.timedelta(milliseconds=10))
            store.set("timed out", "")
        work.wait()

    assert returned(run_ranks(job, 2)) == [True]
