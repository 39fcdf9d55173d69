"""Real jobs, whose own stopwatches say where their time went."""

import collections
import contextlib
import os
import pty
import re
import subprocess
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ddp_job import BATCH, DDP, Net, batches, samples, train
from launching import BIN, alarms, cli, cli_json, script, told, torchrun, until
from torch.utils.data import DataLoader, Dataset

import distlog
from distlog.integrations.torch import device_time
from distlog.testing import run_ranks

spent = collections.Counter()


@contextlib.contextmanager
def stopwatch(part):
    began = time.perf_counter()
    yield
    spent[part] += (time.perf_counter() - began) * 1000


def both_accounts(job, ranks=2):
    """The run, and for each rank what `perf` says and what its stopwatches do."""

    def main(rank):
        job()
        distlog.event("spent", **spent)

    run = run_ranks(main, ranks)
    own = {rank: event.data for event in run.events("spent") for rank in event.ranks}
    return run, [(rank, own[rank["rank"]]) for rank in cli_json("perf", run.path)["ranks"]]


class Rows(Dataset):
    def __init__(self, steps, slow_from=0, seconds=0.06):
        self.steps, self.slow_from, self.seconds = steps, slow_from, seconds

    def __len__(self):
        return BATCH * self.steps

    def read_row(self, index):
        with stopwatch("data"):
            time.sleep(self.seconds * (index % BATCH == 0 and index >= BATCH * self.slow_from))
            return samples(1, index * 100 + int(os.environ["RANK"]))

    def __getitem__(self, index):
        x, y = self.read_row(index)
        return x[0], y[0]


@pytest.mark.every_torch
def test_a_slow_data_loader_is_measured_and_its_line_is_named():
    run, ranks = both_accounts(lambda: train(data=DataLoader(Rows(45, 10), BATCH)))
    finding = run.findings[0]
    assert (finding.code, finding.ranks) == ("input_bound", [0, 1])
    assert finding.summary.endswith("in read_row.") and "num_workers=0" in told(finding)
    for rank, own in ranks:
        assert rank["spent_ms"]["data"] == pytest.approx(own["data"], rel=0.2)
    [trained] = run.sql(
        "SELECT sum(samples) AS samples FROM times WHERE rank = 0 AND step_count > 0"
    )
    assert trained["samples"] == 45 * BATCH


def test_workers_that_fall_behind_are_traced_to_the_dataset_and_their_memory_is_kept():
    run = run_ranks(lambda: train(data=DataLoader(Rows(30), BATCH, num_workers=1)), 1)
    assert run.findings[0].summary.endswith("in __getitem__.")
    assert cli_json("perf", run.path)["memory"][0]["workers_bytes"] > 0


@pytest.mark.parametrize("wrap", [DDP, lambda model: model], ids=["DDP", "no root model"])
def test_a_slow_generator_is_told_from_other_code_by_looks_at_the_stack(wrap):
    def slowly(source):
        for batch in source:
            with stopwatch("data"):
                time.sleep(0.05)
            yield batch

    def log(step):
        time.sleep(0.01)

    run, [(rank, own)] = both_accounts(
        lambda: train(wrap(Net()), slowly(batches(50)), after_step=log), 1
    )
    assert rank["spent_ms"]["data"] == pytest.approx(own["data"], rel=0.3)
    assert run.findings[0].code == "input_bound" and "in slowly" in run.findings[0].summary


def test_evaluation_checkpoints_and_waits_for_them_are_no_part_of_the_step():
    def job():
        model = DDP(Net())

        def pause(step):
            if step % 10 == 9:
                with stopwatch("evaluation"), torch.no_grad():
                    for x, _ in DataLoader(Rows(8, seconds=0), BATCH):
                        model(x)
                        time.sleep(0.04)
            if step % 10 == 4 and dist.get_rank() == 0:
                with stopwatch("checkpoint"):
                    torch.save({"model": model.state_dict(), "slow": Slow()}, "last.pt")

        train(model, batches(40), after_step=pause)

    run, [(first, own), (second, _)] = both_accounts(job)
    assert alarms(run) == []
    assert first["spent_ms"]["evaluation"] == pytest.approx(own["evaluation"], rel=0.2)
    assert first["spent_ms"]["checkpoint"] == pytest.approx(own["checkpoint"], rel=0.2)
    assert second["spent_ms"]["communication"] > own["checkpoint"] * 0.8
    assert max(first["max_step_ms"], second["max_step_ms"]) < own["checkpoint"] / 4


class Slow:
    def __reduce__(self):
        time.sleep(0.4)
        return int, ()


def test_a_pipeline_shows_its_wait_and_its_phases():
    torchrec = pytest.importorskip("torchrec")
    from small_model import BATCH, CPU, KEYS, Model, planned
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

    class WithLoss(Model):
        def forward(self, batch):
            return super().forward(batch.sparse_features), None

    def read():
        for _ in range(30):
            with stopwatch("data"):
                time.sleep(0.08)
            ids = torch.randint(1000, (len(KEYS) * BATCH,), generator=random)
            features = torchrec.KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))
            yield Batch(torch.ones(BATCH), features, torch.ones(BATCH))

    def job():
        random.manual_seed(dist.get_rank())
        model = WithLoss()
        model = DistributedModelParallel(model, device=CPU, plan=planned(model))
        pipeline, source = TrainPipelineSparseDist(model, model.fused_optimizer, CPU), read()
        with contextlib.suppress(StopIteration):
            while True:
                pipeline.progress(source)

    random = torch.Generator()
    run, ranks = both_accounts(job)
    assert run.findings[0].code == "input_bound" and "in read" in run.findings[0].summary
    for rank, own in ranks:
        assert rank["spent_ms"]["data"] == pytest.approx(own["data"], rel=0.2)
        assert rank["steps"] == 30 and {"next_batch", "forward"} <= rank["phases_ms"].keys()
    assert run.sql("SELECT sum(samples) AS n FROM times") == [{"n": 2 * 30 * BATCH}]


def test_a_gpus_times_come_from_events_that_are_read_later_and_never_waited_for():
    class Event:
        """A GPU that is a step behind, and works 10 ms between any two events."""

        def __init__(self, enable_timing):
            self.step = distlog.recording.recorder.active().steps.count

        def record(self, stream):
            pass

        def query(self):
            return distlog.recording.recorder.active().steps.count > self.step

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return 10

    def job():
        with mock.patch.multiple(torch.cuda, Event=Event, current_stream=lambda device: None):
            device_time.start("cuda:0")
            train(Net(), batches(20), after_step=lambda step: time.sleep(0.01))

    run = run_ranks(job, 1)
    timed = [
        event.data["device_ms"] for event in run.events("job.time") if "device_ms" in event.data
    ]
    # In each step: the backward pass and the optimizer, and what lies before each and at its end.
    assert timed and all(ms[1] % 20 == 0 and ms[0] > ms[1] > 0 for ms in timed)
    assert cli_json("perf", run.path)["ranks"][0]["clock"] == "device"


LEAK = """
import os, time, torch, distlog
kept = []
for step in range(600):
    distlog.step(step)
    kept.append(torch.ones(2**20 * (os.environ["RANK"] == "1")))
    time.sleep(0.03)
    if os.path.exists("stop"):
        break
"""


@pytest.mark.slow
def test_a_leak_is_told_while_the_job_runs_and_top_follows_it_to_its_end(no_job_outlives_its_test):
    job = torchrun(script(LEAK))
    until(lambda: "memory_growth: rank 1's host memory has risen" in job.stderr)
    screen = cli("top")
    assert "job: running" in screen and "warning: memory_growth" in screen
    terminal, its_end = pty.openpty()
    top = subprocess.Popen([BIN / "distlog", "top"], stdout=its_end)
    os.close(its_end)
    shown = b""
    while shown.count(b"\x1b[H") < 2:
        shown += os.read(terminal, 1 << 16)
    open("stop", "w").close()
    with contextlib.suppress(OSError):  # once `top` has closed it
        while part := os.read(terminal, 1 << 16):
            shown += part
    assert top.wait(60) == 0 and b"job: succeeded" in shown.rpartition(b"\x1b[H")[2]
    job.wait()
    [finding] = alarms(distlog.load())
    assert (finding.code, finding.ranks) == ("memory_growth", [1])
    assert float(re.search(r"by (\S+) MiB a step", finding.summary)[1]) == pytest.approx(4, rel=0.3)
