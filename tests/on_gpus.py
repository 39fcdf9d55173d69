"""Runs jobs on the fake GPUs, with distlog on or off. The tests of tests/gpu use this.

    on, off = (gpu_case("healthy_ddp", recorded=recorded) for recorded in (True, False))
    on.results[0]["step_ms"], off.results[0]["step_ms"], on.alarms, on.run.events()

Each job gets a new machine. Ranks are forked from pytest, which must never use CUDA itself.
"""

import contextlib
import dataclasses
import datetime
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from launching import JOBS, LOOPBACK, alarms, free_port, torchrun

import distlog.testing.ranks
from distlog.analysis.run import Run
from distlog.store import progress

CASES = JOBS / "gpu_cases.py"
DEADLINE_SECONDS = 120
# Kernels compute nothing here, so all weights stand still and all batches look alike.
_ABOUT_VALUES = {"not_learning", "repeated_data"}


@dataclasses.dataclass
class Outcome:
    results: list  # what each rank returned or printed after RESULT, or None if it never did
    run: Run | None  # None when distlog was off

    @property
    def alarms(self):
        """The errors and warnings that mean something on fake GPUs."""
        return [finding for finding in alarms(self.run) if finding.code not in _ABOUT_VALUES]


def on_gpus(function, ranks=2, *, backend="nccl", timeout=60, **options):
    """Runs `function(rank)` on each rank's own GPU, in a default group with that timeout.

    The function may return a result that JSON can hold. With `backend=None` it chooses its device
    and makes its group itself. `recorded=False` turns distlog off, `check=False` lets ranks fail,
    `deadline` stops a recorded job that has stood still for that many seconds, and other options
    are distlog's settings.
    """

    def main(rank):
        if backend:
            torch.cuda.set_device(rank)
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        result = function(rank)
        if backend:
            torch.cuda.synchronize()
            dist.destroy_process_group()
        return result

    return _fork(main, ranks, **options)


def gpu_case(case, ranks=3, *, job=CASES, **options):
    """Runs a case of gpu_cases.py, or of another script, with the options of `on_gpus`."""

    def main(rank):
        sys.argv = [str(job), case]
        with open(f"stdout-{rank}.txt", "w+") as stdout, contextlib.redirect_stdout(stdout):
            runpy.run_path(str(job), run_name="__main__")
            stdout.seek(0)
            return _printed_results(stdout.read()).get(rank)

    return _fork(main, ranks, **options)


def torchrun_case(case, ranks=3, *, job=CASES, recorded=True, check=True, **variables):
    """Runs a case under real torchrun, which is slower but has the node process and a real exit."""
    folder = Path(tempfile.mkdtemp(prefix="runs-", dir=Path.cwd()))
    variables |= _new_machine() | {"DISTLOG": int(recorded), "DISTLOG_DIR": folder}
    ended = torchrun(job, case, ranks=ranks, **variables).wait(0 if check else None)
    results = _printed_results(ended.stdout)
    runs = [Run(path) for path in folder.iterdir() if path.is_dir() and not path.is_symlink()]
    return Outcome([results.get(rank) for rank in range(ranks)], runs[0] if recorded else None)


def _printed_results(stdout):
    lines = [line for line in stdout.splitlines() if line.startswith("RESULT ")]
    results = [json.loads(line.removeprefix("RESULT ")) for line in lines]
    return {result["rank"]: result for result in results}


def _new_machine():
    folder = tempfile.mkdtemp(prefix="machine-", dir=Path.cwd())
    return {"FAKE_GPU_STATE": folder, "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/trace_rank_"}


def _fork(main, ranks, *, recorded=True, check=True, deadline=DEADLINE_SECONDS, **settings):
    has_used_cuda = torch.cuda.is_initialized() or "torchrec" in sys.modules
    assert not has_used_cuda, "a test used CUDA or imported TorchRec outside its job"
    folder = Path(tempfile.mkdtemp(prefix="results-", dir=Path.cwd()))
    files = [folder / f"{rank}.json" for rank in range(ranks)]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def job(rank):
        files[rank].write_text(json.dumps(main(rank)))

    with mock.patch.dict(os.environ, LOOPBACK | meeting | _new_machine()):
        run = (_run_recorded if recorded else _run_plain)(job, ranks, check, deadline, **settings)
    return Outcome([json.loads(file.read_text()) if file.exists() else None for file in files], run)


class _StandstillClock:
    """Jumps past run_ranks' timeout once no rank has moved for `seconds`. A start may be slow."""

    def __init__(self, seconds):
        self._seconds, self._beats, self._moved = seconds, None, time.monotonic()

    def monotonic(self):
        states = map(progress.read_state, Path().rglob(f"*{progress.SUFFIX}"))
        beats, now = sum(state.beats for state in states if state), time.monotonic()
        if beats != self._beats:
            self._beats, self._moved = beats, now
        return now + DEADLINE_SECONDS if now - self._moved > self._seconds else now


def _run_recorded(job, ranks, check, deadline, **settings):
    # run_ranks would make a default group of gloo, and these jobs make their own.
    no_group, clock = mock.Mock(FileStore=dist.FileStore), _StandstillClock(deadline)
    with mock.patch.multiple(distlog.testing.ranks, dist=no_group, time=clock):
        options = {"timeout": DEADLINE_SECONDS, "check": check}
        return distlog.testing.run_ranks(job, ranks, **options, **settings)


def _run_plain(job, ranks, check, deadline, **settings):
    def start(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        torch.set_num_threads(1)
        job(rank)

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=start, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    end = time.monotonic() + deadline
    for process in processes:
        process.join(max(end - time.monotonic(), 0))
        process.kill()
        process.join()
    codes = [process.exitcode for process in processes]
    assert not (check and any(codes)), f"exit codes {codes}"
