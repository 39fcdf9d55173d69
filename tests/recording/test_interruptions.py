"""What a signal handler raises reaches the job, in whichever line of ours it is raised."""

import ast
import builtins
import functools
import gc
import itertools
import linecache
import logging
import pathlib
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from launching import JOBS, forked
from loguru import logger

import distlog
from distlog.events.job import Log
from distlog.interruptions import ignoring
from distlog.store.layout import Writer
from distlog.store.spool import Spool
from distlog.testing import run_ranks

SOURCE = Path(distlog.__file__).parent
# These read a run, or run in a process of distlog's own, where no handler is the job's.
OUR_OWN_PROCESSES = (
    *("analysis/", "merge/"),
    *("check/", "cli/", "export/", "replan/", "report/", "testing/", "node/", "runtime/__init__"),
    *("shutdown/copier", "shutdown/uploader", "shutdown/wrap_up", "shutdown/alert_sender"),
    *("store/upload", "transport/shipper", "recording/torch_versions"),
)


def swallows(node):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith("suppress")
    if not isinstance(node, ast.ExceptHandler):
        return False
    caught = {name.id for name in ast.walk(node.type) if isinstance(name, ast.Name)}
    caught -= {"RecursionError", "UnicodeDecodeError"}  # of a decoder, beside its own error
    first, last = ast.unparse(node.body[0]), ast.unparse(node.body[-1])
    asks = first.startswith(("pass_on(", "survive(")) or last.startswith("survive(")
    return any(hasattr(builtins, name) for name in caught) and not asks and last != "raise"


def test_every_except_on_a_jobs_thread_asks_first():
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if not str(path.relative_to(SOURCE)).startswith(OUR_OWN_PROCESSES)
        for node in ast.walk(ast.parse(path.read_text()))
        if swallows(node)
    ]
    assert found == []


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def replaces_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Timer:
    def __call__(self, number, frame):
        del frame
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [deletes_its_arguments, replaces_itself, Timer(), functools.partial(deletes_its_arguments)],
)
def test_each_kind_of_handler_is_recognised(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError), ignoring(OSError):
            signal.raise_signal(signal.SIGUSR1)
        with ignoring(OSError):
            raise TimeoutError
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_every_alarm_arrives_in_a_loop_that_logs_and_the_record_has_no_gap(capfd):
    run = forked(JOBS / "awkward.py", "alarm", ranks=1)
    assert "RESULT 0 200 of 200 timeouts arrived" in capfd.readouterr().out
    assert run.findings == []


def interrupt_at_each_line(action, kind, files=(str(SOURCE), "<distlog")):
    """Runs a real handler at the first line in these files, then at the second, and so on."""

    def expire(*_):
        raise kind

    signal.signal(signal.SIGUSR1, expire)
    for target in range(1, 10_000):
        lines, place = 0, None

        def trace(frame, event, argument, target=target):
            nonlocal lines, place
            is_chosen = frame.f_code.co_filename.startswith(files)
            # `try:` is no instruction, so no real signal is handled there.
            is_try = (
                linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip() == "try:"
            )
            if not is_chosen or is_try or event != "line":
                return trace
            if (lines := lines + 1) == target:
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGUSR1)
            return trace

        sys.settrace(trace)
        try:
            action()
        except kind:
            continue
        finally:
            sys.settrace(None)
        assert lines < target, f"swallowed at {place}"
        return target


@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
def test_no_line_of_ours_swallows_it(kind):
    def job():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        log = logging.Logger("alone")
        log.addHandler(logging.NullHandler())
        logger.remove()
        actions = (
            lambda: distlog.event("odd", value=float("nan"), path=Path("x"), thing=log),
            lambda: log.warning("%d of %s", 1, "two"),
            lambda: log.warning("%d of %s", log, log),
            lambda: logger.info("{} of {}", 1, log),
            lambda: model(torch.ones(2)).backward() if model.zero_grad() is None else None,
        )
        with model.no_sync():
            assert all(interrupt_at_each_line(action, kind) > 20 for action in actions)
        before = distlog.recording.recorder.active().steps.number
        model(torch.zeros(2)).backward()
        distlog.event("counted", steps=distlog.recording.recorder.active().steps.number - before)

    run = run_ranks(job, 1)
    assert run.events("counted")[0].data == {"steps": 1}
    assert run.findings == []


def test_no_library_swallows_it_while_a_spool_opens_and_trims_its_files(tmp_path):
    def write_three_segments():
        folder = tmp_path / f"run-{next(numbers)}" / "spools" / "0"
        spool = Spool(folder, Writer.new(0, 0), share_bytes=1)
        for _ in range(3):
            spool.emit(Log(level="INFO", message="x " * 2000, source="stdout"))
        spool.close()

    def job():
        gc.disable()  # Python drops an error in a finalizer, and in the end of an import
        write_three_segments()
        about_paths = (pathlib.__file__.removesuffix("__init__.py"), shutil.__file__, "<frozen ")
        assert interrupt_at_each_line(write_three_segments, TimeoutError, about_paths) > 100

    numbers = itertools.count()
    run_ranks(job, 1)
