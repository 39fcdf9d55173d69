"""`run_ranks` starts real gloo ranks, forked so that they share the test's imports."""

import contextlib
import datetime
import faulthandler
import inspect
import multiprocessing
import multiprocessing.connection
import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from distlog.analysis.findings.finding import verdict
from distlog.analysis.run import Run
from distlog.events.job import End, Stopped
from distlog.integrations.logs import warnings
from distlog.integrations.process import exceptions
from distlog.launchers import aborts, naming, reports, setting_checks, spawn
from distlog.recording import recorder
from distlog.recording.place import LAUNCHER, RANK, Place
from distlog.runtime import activation
from distlog.store import layout

_GRACE_SECONDS = 3  # for the peers of a failed rank to fail by themselves


def run_ranks(
    fn: Callable[..., object],
    world_size: int,
    *,
    timeout: float = 120,
    check: bool = True,
    **settings: Any,
) -> Run:
    """Runs `fn` on `world_size` gloo ranks with distlog on, and returns the merged run.

    `fn` takes no argument, the rank, or the rank and the world size. If a rank fails, the ranks
    outlast `timeout` seconds, or distlog swallows an error of its own, this raises RuntimeError
    with the verdict, unless `check` is false. `settings` are those of `distlog.init`; the run goes
    to a temporary directory unless `dir` or DISTLOG_DIR names one.
    """
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}")
    if "dir" not in settings and not os.environ.get("DISTLOG_DIR"):
        settings["dir"] = tempfile.mkdtemp(prefix="distlog-runs-")
    chosen, problems = setting_checks.read(settings)
    if problems:
        raise ValueError(" ".join(problems))
    with tempfile.TemporaryDirectory(prefix="distlog-") as scratch:
        place = Place(
            settings=chosen,
            identity=naming.new_identity(chosen, [getattr(fn, "__name__", "ranks").strip("<>")]),
            folder=layout.new_folder(),
            launcher=spawn.LAUNCHER.name,
            abilities=spawn.LAUNCHER.abilities,
            role=LAUNCHER,
            world_size=world_size,
            scratch=scratch,
        )
        codes = _launch(fn, place, timeout)
    run = Run(place.run)
    if check and (any(codes) or run.events("job.error")):
        problem = verdict(run.findings) if run.findings else f"exit codes {codes}"
        advice = f"next: distlog doctor {shlex.quote(str(place.run))}"
        raise RuntimeError("\n".join([problem, *_first_traceback(run), advice]))
    return run


def _first_traceback(run: Run) -> list[str]:
    """Later tracebacks are left out, since most come from peers that lost their connection."""
    raised = [event for event in run.events("job.exception") if event.data["origin"] == "uncaught"]
    return [event.data["traceback"].rstrip() for event in raised or run.events("job.error")][:1]


def _launch(fn: Callable[..., object], place: Place, timeout: float) -> list[int | None]:
    layout.create_run(place.run, place.identity)
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=_run_rank, args=(fn, replace(place, role=RANK, rank=rank), timeout))
        for rank in range(place.world_size)
    ]
    with contextlib.closing(recorder.open_spool(place)) as spool:
        spool.emit(reports.start_event(place))
        aborts.begin_attempt()
        running = dict(enumerate(ranks))
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + timeout
            while running and (left := deadline - time.monotonic()) > 0:
                # In short waits: a rank's own children keep its sentinel open.
                multiprocessing.connection.wait(
                    [p.sentinel for p in running.values()], min(left, 0.2)
                )
                for rank in [rank for rank in running if ranks[rank].exitcode is not None]:
                    code = running.pop(rank).exitcode
                    spool.emit(reports.exit_event(place, rank, code, stopped_by_launcher=False))
                    if code:
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if running and not any(process.exitcode for process in ranks):
                spool.emit(Stopped(signal=f"run_ranks' timeout of {timeout} s", first_rank=0))
        finally:
            _stop([process for process in running.values() if process.pid])
        for rank, process in running.items():
            spool.emit(reports.exit_event(place, rank, process.exitcode, stopped_by_launcher=True))
        spool.emit(End())
    return [process.exitcode for process in ranks]


def _stop(processes: list[Any]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(1)
        process.kill()
        process.join()


def _run_rank(fn: Callable[..., object], place: Place, timeout: float) -> None:
    rank, size = place.rank, place.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), DISTLOG="1")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.stop_collecting()
    faulthandler.disable()  # pytest's, so that a fault's stack goes into the run
    activation.activate(place.settings)
    recorder.active().open(place)
    store = dist.FileStore(os.path.join(place.scratch or "", "store"), size)
    limit = datetime.timedelta(seconds=timeout + 2 * _GRACE_SECONDS)
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
        # A rank that ends at once would close its sockets while the others still connect.
        store.set(f"connected/{rank}", "")
        store.wait([f"connected/{peer}" for peer in range(size)])
        fn(*(rank, size)[: _required_arguments(fn)])
    except BaseException as error:  # pytest's failures are no Exception
        exceptions.record(error, "uncaught")
        if isinstance(error, SystemExit):
            raise
        sys.exit(1)


def _required_arguments(fn: Callable[..., object]) -> int:
    parameters = inspect.signature(fn).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(p.kind in positional and p.default is p.empty for p in parameters)
