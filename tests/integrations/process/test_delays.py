"""Real ranks that collect garbage, wait for a CPU or start workers."""

import gc
import os
import signal
import threading
import time

import pytest
import torch
from ddp_job import DDP, Net, samples, train
from torch.utils.data import DataLoader, TensorDataset

from distlog.testing import run_ranks


def steps(model, count, after_step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(count):
        model(samples(4 + step, step)[0]).sum().backward()
        optimizer.step()
        after_step(step)


def windows(run):
    return [row["data"] for row in run.sql("SELECT data FROM events WHERE kind = 'job.time'")]


def test_a_collection_is_a_pause_of_its_step_and_inputs_are_sized():
    def job():
        gc.disable()
        heap = [[] for _ in range(300_000)]
        steps(DDP(Net()), 6, lambda step: step == 3 and gc.collect())
        return len(heap)

    recorded = windows(run_ranks(job, 1))
    pauses = [pause[:2] for window in recorded for pause in window.get("pauses", ())]
    assert pauses == [[3, "garbage_collection"]]
    sizes = {timed[0]: timed[-1] for window in recorded for timed in window.get("waits", ())}
    assert sizes == {step: samples(4 + step, step)[0].numel() for step in range(1, 5)}


def test_a_signal_in_a_collection_reaches_the_job():
    def job():
        # What earlier tests have left would run Python in a collection, and swallow the exception.
        gc.callbacks[:] = [call for call in gc.callbacks if "hypothesis" not in call.__module__]
        gc.collect()
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        heap = [[] for _ in range(500_000)]
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
            for _ in range(20):
                gc.collect()
        return len(heap)

    run_ranks(job, 1)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel does not count")
def test_the_wait_for_a_cpu_is_the_kernels():
    def waited_ms():
        with open(f"/proc/self/task/{threading.get_native_id()}/schedstat") as file:
            return int(file.read().split()[1]) / 1e6

    def compete(step):
        """Shares this rank's CPU with a child until the kernel has counted 50 ms."""
        if step != 2:
            return
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        if not (child := os.fork()):
            while time.process_time() < 5:
                pass
            os._exit(0)
        until = waited_ms() + 50
        while waited_ms() < until:
            pass
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)

    recorded = windows(run_ranks(lambda: steps(DDP(Net()), 5, compete), 1))
    [timed] = [timed for window in recorded for timed in window.get("waits", ()) if timed[0] == 2]
    assert 50 <= timed[8] <= timed[2] * 1.5
    assert sum(window.get("cpu_wait_ms", 0) for window in recorded) >= timed[8]


@pytest.mark.every_torch
@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_start_of_an_epochs_workers_is_a_pause_unless_they_persist(is_persistent):
    def job():
        loader = DataLoader(
            TensorDataset(*samples(8, 0)),
            batch_size=4,
            num_workers=1,
            worker_init_fn=lambda worker: time.sleep(0.1),
            persistent_workers=is_persistent,
        )
        train(data=(batch for _ in range(3) for batch in loader))

    recorded = windows(run_ranks(job, 1))
    pauses = [pause for window in recorded for pause in window.get("pauses", ())]
    starts = [(step, ms >= 100) for step, cause, ms, _ in pauses if cause == "starting_workers"]
    assert starts == ([] if is_persistent else [(1, True), (3, True)])
