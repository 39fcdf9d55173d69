"""Records exceptions wherever they surface, and leaves a stack behind at a fatal signal."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from typing import Any

from msgspec.structs import replace

from distlog.events.job import NO_LAUNCHER, ExitCall, Failure, RankState, Resumed, Snapshot
from distlog.integrations import collectives, origins, stacks
from distlog.recording.guard import guarded
from distlog.recording.patching import OUR_FILES, Wrapper, when_imported, wrap
from distlog.recording.place import RANK
from distlog.recording.recorder import active
from distlog.store.progress import FAULT_SUFFIX

_NO_FAILURE = (SystemExit, GeneratorExit, StopIteration)


def install() -> None:
    recorder = active()
    sys.excepthook = _chain(sys.excepthook)
    threading.excepthook = _chain_for_threads(threading.excepthook)
    when_imported("torch.distributed.distributed_c10d", _attach_clean_up)
    recorder.on_open.append(_leave_stacks_at_signals)
    wrap(sys, "exit", _noting_exit("sys.exit"))
    wrap(os, "_exit", _noting_exit("os._exit"))
    recorder.on_tick.append(_Handling().check)
    recorder.on_finish.append(_record_last_error)


_last_uncaught = 0


@guarded
def record(error: BaseException | None, origin: str, thread: str | None = None) -> None:
    global _last_uncaught
    if error is None or isinstance(error, SystemExit):
        return
    if origin == "uncaught":
        if _last_uncaught == id(error):
            return
        _last_uncaught = id(error)
    recorder = active()
    recorder.recover_from_deletion()
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith(OUR_FILES)]
    failure = Failure(
        origin=origin,
        type=type(error).__name__,
        message=str(report)[:20_000],
        traceback="".join(report.format())[-200_000:],
        stack=stacks.of_error(error),
        causes=_causes(report),
        thread=thread,
        state=_state(origin),
    )
    # A rank that dies before it has joined the others still leaves a run.
    launched = "torch" in sys.modules and {"RANK", "SLURM_PROCID"} & os.environ.keys()
    is_agent = "torch.distributed.run" in sys.modules or "torchrun" in sys.argv[0]
    (recorder.emit if launched and not is_agent else recorder.observe)(failure)


def _state(origin: str) -> RankState:
    """Whether a rank gets over an error shows in its later collectives, so count them now."""
    state = active().state()
    if origin == "handling" and (counts := collectives.counts()):
        seen = state.snapshot or Snapshot()
        counts.last = seen.collectives.last if seen.collectives else None
        state.snapshot = replace(seen, collectives=counts)
    return state


def _causes(report: traceback.TracebackException | None) -> list[str]:
    causes: list[str] = []
    while report and len(causes) < 10:
        report = report.__cause__ or (None if report.__suppress_context__ else report.__context__)
        if report:
            causes.append("".join(report.format_exception_only()).strip()[:2000])
    return causes


def _chain(original: Any) -> Any:
    def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
        record(error, "uncaught")
        original(kind, error, trace)

    origins.mark(excepthook)
    return excepthook


def _chain_for_threads(original: Any) -> Any:
    def excepthook(event: Any) -> None:
        record(event.exc_value, "thread", event.thread and event.thread.name)
        original(event)

    origins.mark(excepthook)
    return excepthook


def _noting_exit(function: str) -> Wrapper:
    """`except Exception: sys.exit(1)` hides the error, and makes victims look like the culprit."""

    def wrapper(original: Any) -> Any:
        def exit(*args: Any, **kwargs: Any) -> Any:
            _note_exit(function, *args[:1])
            return original(*args, **kwargs)

        return exit

    return wrapper


@guarded
def _note_exit(function: str, status: object = None) -> None:
    place = active().place
    ends_rank = function == "os._exit" or threading.current_thread() is threading.main_thread()
    failing = status is not None and not (isinstance(status, int) and status == 0)
    if not (place and place.role == RANK and ends_rank and failing) or _last_uncaught:
        return
    stack = stacks.of_frame(sys._getframe())
    if "multiprocessing/popen_fork.py" not in "".join(stack[-1:]):  # how any forked rank ends
        record(sys.exc_info()[1], "exiting")
        active().emit(ExitCall(function=function, stack=stack))


def _record_last_error() -> None:
    """For scripts that replace sys.excepthook."""
    if not hasattr(sys, "ps1") and "pytest" not in sys.modules:  # these two set it and go on
        record(getattr(sys, "last_value", None), "uncaught")


def _attach_clean_up(c10d: Any) -> None:
    """Peers fail as soon as the group is destroyed, and torchrun may then kill this rank first."""

    def wrapper(original: Any) -> Any:
        def update_default_group(group: Any) -> None:
            if group is None:
                record(sys.exc_info()[1], "handling")
            original(group)

        return update_default_group

    wrap(c10d, "_update_default_pg", wrapper)


class _Handling:
    """Notices, from the watchdog, an exception whose `except` or `finally` block takes long."""

    def __init__(self) -> None:
        self._seen = self._recorded = 0  # ids: an exception would keep its frames' tensors alive

    def check(self) -> None:
        found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
        error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
        current = 0 if error is None or isinstance(error, _NO_FAILURE) else id(error)
        place = active().place
        if self._recorded and not current and place and place.rank is not None:
            active().observe(Resumed(rank=place.rank, after="exception"))
            self._recorded = 0
        if current and current == self._seen != self._recorded:
            record(error, "handling")
            self._recorded = current
        self._seen = current


@guarded
def _leave_stacks_at_signals() -> None:
    recorder = active()
    assert recorder.spool and recorder.place
    if recorder.place.role != RANK or recorder.place.launcher == NO_LAUNCHER:
        return  # only a launcher could tell which signal it was
    with contextlib.suppress(OSError):
        path = recorder.spool.folder / (recorder.spool.writer.name + FAULT_SUFFIX)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        # A Python handler would not run during a collective, and so would delay the rank's death.
        faulthandler.register(signal.SIGTERM, fd, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=_restore_sigterm)
        if not faulthandler.is_enabled():
            faulthandler.enable(fd, all_threads=False)
            os.register_at_fork(after_in_child=faulthandler.disable)


@guarded
def _restore_sigterm() -> None:
    """Unregistering puts back the handler from before ours, over any that the script has set."""
    faulthandler.unregister(signal.SIGTERM)
    if (handler := signal.getsignal(signal.SIGTERM)) is not None:
        signal.signal(signal.SIGTERM, handler)
