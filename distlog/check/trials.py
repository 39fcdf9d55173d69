"""Each check returns what it saw, or raises CheckFailed."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from distlog import settings
from distlog.analysis.findings import diagnose
from distlog.analysis.findings.finding import NOTE, Finding
from distlog.analysis.integrations import hot_core
from distlog.analysis.wording import count
from distlog.check.jobs import CheckFailed, Job
from distlog.store import disks
from distlog.store.layout import RunError

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_COUNT_GPUS = (
    "import torch; print(torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0)"
)


class Result(msgspec.Struct):
    name: str
    outcome: str
    detail: str


class _Machine(NamedTuple):
    scratch: Path
    backend: str
    ranks: int

    def start(self, case: str, **variables: str) -> Job:
        return Job(self.scratch, case, self.backend, self.ranks, **variables)


def run_all() -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="distlog-check-") as scratch:
        gloo = _Machine(Path(scratch), "gloo", 2)
        trials = {name: (trial, gloo) for name, trial in _TRIALS.items()} | {"disk": (_disk, gloo)}
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
            gpus = pool.submit(_count_gpus)
            yield from pool.map(lambda name: _result(name, *trials[name]), trials)
        nccl = _Machine(Path(scratch), "nccl", min(gpus.result(), 2))
        for name, trial in _TRIALS.items():  # one at a time: they share the GPUs
            if nccl.ranks < (2 if trial in (_hang, _mismatch) else 1):
                why = "this check needs two GPUs" if nccl.ranks else "torch sees no GPU"
                yield Result(f"{name} on NCCL", SKIPPED, why)
            else:
                yield _result(f"{name} on NCCL", trial, nccl)


def _count_gpus() -> int:
    """Asks another process, so that this one holds no GPU."""
    command, variables = [sys.executable, "-c", _COUNT_GPUS], os.environ | {"DISTLOG": "0"}
    said = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.split()
    return int(said[-1]) if said and said[-1].isdigit() else 0


def _result(name: str, trial: Callable[[_Machine], str], machine: _Machine) -> Result:
    try:
        return Result(name, PASSED, trial(machine))
    except (CheckFailed, RunError, OSError) as error:
        return Result(name, FAILED, str(error))


def _alarms(job: Job) -> list[Finding]:
    try:
        return [finding for finding in diagnose(job.record()) if finding.severity != NOTE]
    except RunError as error:
        raise CheckFailed(f"no run was recorded. {job.last_words()}") from error


def _expect_quiet(job: Job) -> None:
    # A busy machine may well make one rank late.
    if alarms := [finding for finding in _alarms(job) if finding.code != "straggler"]:
        raise CheckFailed(f"a healthy job got {alarms[0].code}: {alarms[0].summary}")


def _healthy(machine: _Machine) -> str:
    off = machine.start("healthy", DISTLOG="0").succeed()
    on = machine.start("healthy").succeed()
    if on.lines("result ") != off.lines("result ") or len(on.lines("result ")) != machine.ranks:
        raise CheckFailed("the weights or the random state differ with distlog on.")
    _expect_quiet(on)
    no_sync = ", no device sync" if machine.backend == "nccl" else ""
    core = f"the hot core ran in {hot_core(on.record())}"
    return f"equal weights with distlog on and off{no_sync}, and no finding; {core}"


def _expect_cause(job: Job, code: str, machine: _Machine, function: str) -> str:
    rank, alarms = machine.ranks - 1, _alarms(job)
    if not alarms:
        raise CheckFailed(f"there was no finding. {job.last_words()}")
    first = alarms[0]
    is_named = function in "".join([first.summary, *first.evidence])
    if (first.code, first.ranks) != (code, [rank]) or not is_named:
        raise CheckFailed(f"expected {code} on rank {rank}, got {first.code}: {first.summary}")
    return f"{code} names rank {rank} and `{function}`"


def _crash(machine: _Machine) -> str:
    job = machine.start("crash")
    job.end()
    return _expect_cause(job, "crash", machine, "lose_the_batch")


def _has_told_of_the_fault(job: Job) -> bool:
    """A slow start or a slow first step is a stall too, so only what follows the fault counts."""
    since = job.console.partition("planting the fault")[2]
    return any(line.startswith("distlog: ") and "at step" in line for line in since.splitlines())


def _stalling(case: str, code: str, function: str, machine: _Machine) -> str:
    job = machine.start(case, DISTLOG_STALL_SECONDS="3")
    job.end(stop_when=_has_told_of_the_fault)
    return _expect_cause(job, code, machine, function)


_hang = functools.partial(_stalling, "hang", "hang", "wait_for_data")
_mismatch = functools.partial(_stalling, "mismatch", "collective_mismatch", "log_alone")


def _gather(machine: _Machine) -> str:
    job = machine.start("gather").succeed()
    if job.lines("gathered ") != [f"gathered {machine.ranks}"]:
        raise CheckFailed(f"rank 0 did not get every rank's event. {job.last_words()}")
    _expect_quiet(job)
    return f"rank 0 got the events of {count(machine.ranks, 'rank')}"


def _disk(machine: _Machine) -> str:
    directory = Path(settings.read()[0].dir)
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".distlog-check-", dir=existing) as inside:
            _expect_quiet(machine.start("healthy", DISTLOG_DIR=inside).succeed())
    except OSError as error:
        raise CheckFailed(f"cannot write to {existing} ({error.strerror}).") from error
    how = "directly" if disks.is_local(str(existing)) else "through a local disk"
    return f"a whole run was written to {existing}, {how}"


_TRIALS: dict[str, Callable[[_Machine], str]] = {
    "healthy": _healthy,
    "crash": _crash,
    "hang": _hang,
    "mismatch": _mismatch,
    "gather": _gather,
}
