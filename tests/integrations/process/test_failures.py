"""Jobs that go wrong on real gloo ranks, and what `distlog doctor` makes of them."""

import os
import runpy
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from launching import JOBS, alarms, cli, cli_json, forked, told
from torch import nn

import distlog
from distlog.testing import run_ranks

pytestmark = pytest.mark.slow


def ddp(case, *arguments, ranks=3, **options):
    return forked(JOBS / "ddp_faults.py", case, *arguments, ranks=ranks, check=False, **options)


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setenv("TIMEOUT", "4")


@pytest.mark.parametrize(
    ("case", "code", "rank", "words"),
    [
        ("exception", "crash", 1, ["ValueError: shard 17", "in fail", "Victims: rank 0"]),
        ("sigkill", "killed", 0, ["SIGKILL", "memory", "Victims: rank 1"]),
        ("segfault", "killed", 1, ["SIGSEGV", "in string_at"]),
    ],
)
@pytest.mark.every_torch
def test_a_torchrec_job_that_dies_names_its_rank_and_step(case, code, rank, words):
    [finding] = alarms(forked(JOBS / "faults.py", case, check=False))
    assert (finding.code, finding.ranks, finding.step) == (code, [rank], 3)
    assert all(word in told(finding) for word in words), told(finding)


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("exception", "crash", "ValueError: bad record on rank 1"),
        ("chained", "crash", "in the chain was KeyError: 'user_id'"),
        ("in_loader", "crash", "ValueError: bad record on rank 1 (in a DataLoader worker)"),
        ("caught_then_exit", "crash", "ValueError: bad record on rank 1"),
        ("all_catch_and_exit", "crash", "ValueError: bad record on rank 1"),
        ("logs_and_returns", "crash", "ValueError: bad record on rank 1"),
        ("trains_in_except", "crash", "ValueError: bad record on rank 1"),
        ("sys_exit", "crash", "The rank called sys.exit at:"),
        ("exit_message", "crash", "no checkpoint at /data/last"),
        ("os_exit", "crash", "exited with code 7"),
        ("leaves_early", "crash", "exited at step 3"),
        ("sigterm", "killed", "SIGTERM"),
        ("abort", "killed", "SIGABRT"),
    ],
)
def test_only_the_rank_at_fault_is_blamed(case, code, words):
    [finding] = alarms(ddp(case))
    assert (finding.code, finding.ranks, finding.step) == (code, [1], 3)
    assert words in told(finding)
    assert any(item.startswith("Victims: rank") for item in finding.evidence)


@pytest.mark.parametrize(
    ("case", "code"), [("exception", "crash"), ("sigkill", "killed"), ("uneven_data", "hang")]
)
def test_a_late_step_is_exact(case, code, short_timeout):
    [finding] = alarms(ddp(case, 137, ranks=2))
    assert (finding.code, finding.ranks, finding.step) == (code, [1], 137)


def test_the_same_error_on_all_ranks_is_one_finding():
    [finding] = alarms(ddp("all_ranks", ranks=4))
    assert (finding.code, finding.ranks) == ("crash", [0, 1, 2, 3])


def test_a_killed_loader_worker_is_its_ranks_crash():
    [finding] = alarms(ddp("loader_killed"))
    assert (finding.code, finding.ranks) == ("crash", [1])
    assert "DataLoader worker" in finding.summary


@pytest.mark.parametrize("case", ["finally_barrier", "slow_cleanup", "in_thread"])
def test_an_error_outranks_the_hang_that_it_causes(case, short_timeout):
    first = ddp(case).findings[0]
    assert (first.code, first.severity, first.ranks) == ("crash", "error", [1])
    assert "ValueError: bad record on rank 1" in first.summary


def test_an_abort_inside_a_gloo_collective_is_a_kill_and_no_timeout():
    def job(rank):
        dist.barrier()
        if rank == 1:
            threading.Timer(7, os.abort).start()
            dist.barrier()
        time.sleep(60)

    first = run_ranks(job, 2, check=False).findings[0]
    assert (first.code, first.ranks) == ("killed", [1])


def test_a_thread_that_dies_without_harm_is_a_warning():
    run = ddp("harmless_thread")
    assert [(f.code, f.severity) for f in alarms(run)] == [("crash", "warning")]
    assert "in thread metrics" in cli("doctor", run.path)


@pytest.mark.parametrize("case", ["healthy", "handled"])
@pytest.mark.every_torch
def test_a_job_that_succeeds_has_no_finding(case):
    assert cli_json("doctor", ddp(case, ranks=4).path)["findings"] == []


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("stuck", "in wait_for_a_lock"),
        ("sigstop", "stopped responding"),
        ("never_sends", "waiting in recv"),
    ],
)
@pytest.mark.every_torch
def test_a_hang_blames_the_rank_that_the_others_wait_for(case, words, short_timeout):
    [finding] = cli_json("doctor", ddp(case).path, code=1)["findings"]
    assert (finding["code"], finding["ranks"]) == ("hang", [1])
    assert words in finding["summary"] + "".join(finding["evidence"])


@pytest.mark.parametrize("case", ["late_loader", "late_layer"])
@pytest.mark.every_torch
def test_a_ddp_straggler_is_found(case):
    [finding] = alarms(ddp(case, ranks=4))
    assert (finding.code, finding.severity, finding.ranks) == ("straggler", "warning", [1])


@pytest.mark.parametrize(
    ("where", "pipelined"),
    [("loading", True), ("before_lookup", False), ("after_lookup", False), ("after_lookup", True)],
)
def test_a_torchrec_straggler_is_found_wherever_it_is_late(where, pipelined):
    def job(rank):
        sys.argv = ["faults.py"]
        torch.manual_seed(0)
        faults = runpy.run_path(str(JOBS / "faults.py"))

        def delay(place):
            time.sleep(0.4 * (rank == 0 and place == where))

        model = faults["shard"](faults["Model"]())
        model.module.bottom.register_forward_pre_hook(lambda *_: delay("before_lookup"))
        model.module.top.register_forward_pre_hook(lambda *_: delay("after_lookup"))

        def batch_at(step):
            delay("loading")
            return faults["make_batch"](step)

        if not pipelined:
            return faults["train"](model, batch_at, steps=13)
        optimizer = torch.optim.SGD(
            [*model.module.top.parameters(), *model.module.bottom.parameters()]
        )
        pipeline = faults["TrainPipelineSparseDist"](model, optimizer, torch.device("cpu"))
        batches = map(batch_at, range(13))
        for _ in range(13):
            pipeline.progress(batches)

    assert [(f.code, f.ranks) for f in alarms(run_ranks(job, 2))] == [("straggler", [0])]


def test_a_checkpoint_now_and_then_makes_no_straggler():
    def job(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        for step in range(60):
            time.sleep(0.03 + (rank == 0 and step % 25 == 20))
            model(torch.ones(2)).backward()

    assert not alarms(run_ranks(job, 2))


def test_a_pause_that_ends_is_only_a_note():
    def job(rank):
        dist.barrier()
        while rank == 1 and not distlog.load().events("job.stall"):
            time.sleep(0.3)
        dist.barrier()

    findings = run_ranks(job, 2, stall_seconds=1).findings
    assert [(finding.code, finding.severity) for finding in findings] == [("hang", "note")]
