"""distlog.gather() on ranks that have no agent and share no directory."""

import multiprocessing
import os
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launching import cli_json

import distlog

pytestmark = pytest.mark.slow


def on_separate_hosts(job, size=2, off=()):
    def main(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        if rank not in off:
            distlog.init(dir=f"host{rank}")
        dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=size)
        job(rank)
        total = torch.tensor(1)
        dist.all_reduce(total)
        assert total == size  # the job's own collectives still pair up

    ranks = [
        multiprocessing.get_context("fork").Process(target=main, args=(r,)) for r in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * size


def senders(run):
    return [event.ranks for event in run.events("hello")]


def test_ranks_that_were_forked_by_hand_leave_a_merged_run():
    on_separate_hosts(say_hello_and_gather)
    [log] = Path("host0").glob("*/job.log")
    assert "[0-1]" in log.read_text()


@pytest.mark.every_torch
def test_rank_0_gets_the_merged_run_and_the_others_none():
    def job(rank):
        distlog.event("hello")
        run = distlog.gather()
        assert senders(run) == [[0, 1]] if rank == 0 else run is None

    on_separate_hosts(job)
    summary = cli_json("show", "host0")
    assert (summary["world_size"], summary["missing_ranks"]) == (2, [])


def test_a_second_gather_sends_only_what_is_new():
    def job(rank):
        sent = []
        for size in (500_000, 10):
            distlog.event("hello", text=random.Random(0).randbytes(size).hex())  # hard to deflate
            with mock.patch.object(dist, "gather", wraps=dist.gather) as spy:
                distlog.gather()
            sent.append(sum(call.args[0].numel() for call in spy.call_args_list))
        assert sent[0] > 500_000 and 0 < sent[1] < 20_000

    on_separate_hosts(job)
    assert senders(distlog.load("host0")) == [[0, 1], [0, 1]]


def test_more_than_one_round_of_bytes_arrives_whole():
    def job(rank):
        for number in range(12 * rank):
            distlog.event("hello", number=number, text="x" * 900_000)
        distlog.gather()

    on_separate_hosts(job)
    events = distlog.load("host0").events("hello")
    assert [(e.data["number"], len(e.data["text"])) for e in events] == [
        (number, 900_000) for number in range(12)
    ]


def test_a_subgroup_gathers_on_its_own_first_rank():
    def job(rank):
        distlog.event("hello")
        run = distlog.gather(dist.new_group([1, 2]))
        assert senders(run) == [[1, 2]] if rank == 1 else run is None

    on_separate_hosts(job, size=3)
    assert senders(distlog.load("host0")) == [[0]]


def say_hello_and_gather(rank):
    distlog.event("hello")
    distlog.gather()


def test_a_rank_with_distlog_off_takes_part_and_is_stated_missing():
    on_separate_hosts(say_hello_and_gather, size=3, off=[1])
    assert senders(distlog.load("host0")) == [[0, 2]]
    assert cli_json("show", "host0")["missing_ranks"] == [1]


def test_with_distlog_off_on_rank_0_the_others_keep_their_record():
    on_separate_hosts(say_hello_and_gather, off=[0])
    assert senders(distlog.load("host1")) == [[1]]


def test_a_rank_that_cannot_read_its_spool_stays_in_step():
    def job(rank):
        distlog.event("hello")
        with mock.patch("distlog.transport.outbox.open", side_effect=OSError, create=True):
            distlog.gather()
        distlog.gather()

    on_separate_hosts(job)
    assert senders(distlog.load("host0")) == [[0, 1]]
