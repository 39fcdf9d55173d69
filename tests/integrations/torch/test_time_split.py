"""Real jobs, on a clock that moves only where they say so."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ddp_job import BATCH, DDP, Net, batches, samples, train
from launching import BIN, alarms, cli, cli_json, script, told, torchrun, until
from torch.utils.data import DataLoader, Dataset

import distlog
from distlog.integrations.process import activity, cpu_waits, watchdog
from distlog.integrations.torch import checkpoints
from distlog.integrations.torch.ledger import native
from distlog.recording import timeline
from distlog.recording.delays import HoldUps
from distlog.recording.recorder import active
from distlog.testing import run_ranks


class Clock:
    def __init__(self):
        self.now, self.epoch = time.perf_counter(), time.time() - time.perf_counter()

    def time(self):
        return self.epoch + self.now

    def spend(self, seconds):
        """Takes the look at the stack that the watchdog would, from the caller's line."""
        if seconds:
            with mock.patch.object(
                activity.other_threads, "frame_of", return_value=sys._getframe(1)
            ):
                activity.look(active().timeline, seconds)
            self.now += seconds


clock = Clock()


def on_the_clock(job, ranks=2):
    """Returns the run, and what `perf` says of each rank."""

    def main():
        clock.__init__()
        for module in (timeline, native, checkpoints):
            module.perf_counter = lambda: clock.now
        active().core.clock = lambda: clock.now
        timeline.time, watchdog.activity = clock, mock.Mock()
        active().timeline.delays = HoldUps()  # the kernel's clocks are not this one
        cpu_waits._waited_seconds = lambda path: 0
        job()

    run = run_ranks(main, ranks)
    return run, cli_json("perf", run.path)["ranks"]


class Rows(Dataset):
    def __init__(self, steps, slow_from=0, seconds=0.06, spend=clock.spend):
        self.steps, self.slow_from, self.seconds, self.spend = steps, slow_from, seconds, spend

    def __len__(self):
        return BATCH * self.steps

    def read_row(self, index):
        self.spend(self.seconds * (index % BATCH == 0 and index >= BATCH * self.slow_from))
        return samples(1, index * 100 + int(os.environ["RANK"]))

    def __getitem__(self, index):
        x, y = self.read_row(index)
        return x[0], y[0]


@pytest.mark.every_torch
def test_a_slow_data_loader_is_measured_and_its_line_is_named():
    run, ranks = on_the_clock(lambda: train(data=DataLoader(Rows(45, 10), BATCH)))
    finding = run.findings[0]
    assert (finding.code, finding.ranks) == ("input_bound", [0, 1])
    assert finding.summary.endswith("in read_row.") and "num_workers=0" in told(finding)
    assert [rank["spent_ms"]["data"] for rank in ranks] == [35 * 60] * 2
    [trained] = run.sql(
        "SELECT sum(samples) AS samples FROM times WHERE rank = 0 AND step_count > 0"
    )
    assert trained["samples"] == 45 * BATCH


def test_workers_that_fall_behind_are_traced_to_the_dataset_and_their_memory_is_kept():
    def arrived(batch):
        """The rank's own wait for a batch is all that its clock can see."""
        clock.spend(0.06)
        if active().steps.count:  # before the first step, memory is seldom sampled
            until(lambda: watchdog._running[0].memory._workers_bytes)
        return batch

    def job():
        loader = DataLoader(Rows(30, seconds=0), BATCH, num_workers=1)
        iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
        fetch = iterator._next_data
        with mock.patch.object(iterator, "_next_data", lambda self: arrived(fetch(self))):
            train(data=loader)

    run, _ = on_the_clock(job, 1)
    assert run.findings[0].summary.endswith("in __getitem__.")
    assert cli_json("perf", run.path)["memory"][0]["workers_bytes"] > 0


@pytest.mark.parametrize("wrap", [DDP, lambda model: model], ids=["DDP", "no root model"])
def test_a_slow_generator_is_told_from_other_code_by_looks_at_the_stack(wrap):
    def slowly(source):
        for batch in source:
            clock.spend(0.05)
            yield batch

    def log(step):
        clock.spend(0.01)

    run, [rank] = on_the_clock(lambda: train(wrap(Net()), slowly(batches(50)), after_step=log), 1)
    assert rank["step_ms"] == pytest.approx(
        {"data": 50, "other": 10, "compute": 0, "communication": 0}
    )
    assert run.findings[0].code == "input_bound" and "in slowly" in run.findings[0].summary


def test_evaluation_checkpoints_and_waits_for_them_are_no_part_of_the_step():
    def job():
        model = DDP(Net())

        def pause(step):
            clock.spend(0.02)
            if step % 10 == 9:
                with torch.no_grad():
                    for x, _ in DataLoader(Rows(8, seconds=0), BATCH):
                        clock.spend(0.04)
                        model(x)
            if step % 10 == 4 and dist.get_rank() == 0:
                torch.save({"model": model.state_dict(), "slow": Slow()}, "last.pt")

        def wait_for_the_save(gradient):
            """DDP queues its wait in the same way, as the first gradient is ready."""
            if active().steps.number % 10 == 5 and dist.get_rank() == 1:
                torch.autograd.Variable._execution_engine.queue_callback(lambda: clock.spend(0.4))

        model.module.head.bias.register_hook(wait_for_the_save)
        train(model, batches(40), after_step=pause)

    run, (first, second) = on_the_clock(job)
    assert alarms(run) == []
    assert (first["spent_ms"]["evaluation"], first["spent_ms"]["checkpoint"]) == (4 * 320, 4 * 400)
    assert second["spent_ms"]["communication"] == 4 * 400
    assert first["max_step_ms"] == second["max_step_ms"] == 20
    assert "20 ms each" in cli("show", run.path)


class Slow:
    def __reduce__(self):
        clock.spend(0.4)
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
            clock.spend(0.08)
            ids = torch.randint(1000, (len(KEYS) * BATCH,), generator=random)
            features = torchrec.KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))
            yield Batch(torch.ones(BATCH), features, torch.ones(BATCH))

    def job():
        random.manual_seed(dist.get_rank())
        torch.manual_seed(0)
        model = WithLoss()
        model = DistributedModelParallel(model, device=CPU, plan=planned(model))
        pipeline, source = TrainPipelineSparseDist(model, model.fused_optimizer, CPU), read()
        with contextlib.suppress(StopIteration):
            while True:
                pipeline.progress(source)

    random = torch.Generator()
    run, ranks = on_the_clock(job)
    assert run.findings[0].code == "input_bound" and "in read" in run.findings[0].summary
    for rank in ranks:
        assert (rank["spent_ms"]["data"], rank["phases_ms"]["next_batch"]) == (30 * 80, 80)
        assert rank["steps"] == 30 and {"next_batch", "forward"} <= rank["phases_ms"].keys()
    assert run.sql("SELECT sum(samples) AS n FROM times") == [{"n": 2 * 30 * BATCH}]


def test_waits_are_kept_for_each_group():
    class Slow(dist.Work):
        def wait(self, *timeout):
            clock.spend(self.seconds)
            return True

    class Backend(dist.ProcessGroup):
        def allreduce(self, tensors, options):
            work = Slow()
            work.seconds = self.seconds
            return work

        def getBackendName(self):
            return "mpi"

    def group(name, seconds):
        made = type(name, (Backend,), {"group_name": name, "seconds": seconds})(0, 1)
        dist.distributed_c10d._world.pg_group_ranks[made] = {0: 0}
        return made

    def job():
        groups = [group("tensor", 0.01), group("data", 0.03)]
        for step in range(4):
            distlog.step(step)
            for one in groups:
                one.allreduce([torch.ones(1)], None).wait()

    run, _ = on_the_clock(job, 1)
    names = {str(event.data["number"]): event.data["name"] for event in run.events("torch.group")}
    timed = [waits for event in run.events("job.time") for waits in event.data.get("waits", [])]
    assert [(step, {names[n]: ms for n, ms in by.items()}) for step, _, _, by, *_ in timed] == [
        (step, {"tensor": 10, "data": 30}) for step in (1, 2)
    ]


LEAK = """
import os, time, torch, distlog
from unittest import mock
from distlog.integrations.process import memory
kept, began = [], time.time_ns()
# By this clock each step takes 30 ms, so the leak is steady on a busy machine too.
memory.time = mock.Mock(wraps=time, time_ns=lambda: began + len(kept) * 30_000_000)
for step in range(600):
    distlog.step(step)
    kept.append(torch.ones(2**20 * (os.environ["RANK"] == "1")))
    time.sleep(0.03)
    if os.path.exists("stop"):
        break
while not os.path.exists("stop"):
    time.sleep(0.03)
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
