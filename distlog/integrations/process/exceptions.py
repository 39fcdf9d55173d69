"""Records exceptions wherever they surface."""

import os
import sys
import threading
import traceback
from typing import Any

from msgspec.structs import replace

from distlog.events.job import Failure, RankState, Resumed, Snapshot
from distlog.integrations.logs import origins
from distlog.integrations.logs.pending import masked_again
from distlog.integrations.process import other_threads, stacks
from distlog.integrations.torch import collectives
from distlog.recording import threads
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import OUR_FILES, transparent, wrap
from distlog.recording.recorder import active

_NO_FAILURE = (SystemExit, GeneratorExit, StopIteration)


def _attach(sys: Any) -> None:
    recorder = active()
    wrap(sys, "excepthook", _chain)
    wrap(threading, "excepthook", _chain_for_threads)
    # Peers fail as soon as the group is destroyed, and torchrun may then kill this rank first.
    recorder.on_group_destroyed.append(lambda: record(sys.exc_info()[1], "handling"))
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
    recorder.recover_lost_files()
    for callback in recorder.on_failure:
        guarded(callback)(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith(OUR_FILES)]
    failure = Failure(
        origin=origin,
        type=type(error).__name__,
        message=masked_again(str(report))[:20_000],
        traceback=masked_again("".join(report.format()))[-200_000:],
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
    if origin == "handling" and (counts := collectives.Watch().count()):
        seen = state.snapshot or Snapshot()
        counts.last = seen.collectives.last if seen.collectives else None
        state.snapshot = replace(seen, collectives=counts)
    return state


def _causes(report: traceback.TracebackException | None) -> list[str]:
    causes: list[str] = []
    while report and len(causes) < 10:
        report = report.__cause__ or (None if report.__suppress_context__ else report.__context__)
        if report:
            causes.append(masked_again("".join(report.format_exception_only())).strip()[:2000])
    return causes


def pass_over(error: BaseException) -> None:
    """Ignores a launcher's report that its ranks failed, which is no reason for a new run."""
    global _last_uncaught
    if not active().place:
        _last_uncaught = id(error)


def has_recorded_uncaught() -> bool:
    return bool(_last_uncaught)


def _chain(original: Any) -> Any:
    def excepthook(*args: Any, **kwargs: Any) -> Any:
        record(args[1] if len(args) > 1 else None, "uncaught")
        return original(*args, **kwargs)

    origins.mark(transparent(excepthook))
    return excepthook


def _chain_for_threads(original: Any) -> Any:
    def excepthook(*args: Any, **kwargs: Any) -> Any:
        _record_of_thread(*args[:1])
        return original(*args, **kwargs)

    origins.mark(transparent(excepthook))
    return excepthook


@guarded
def _record_of_thread(event: Any) -> None:
    record(event.exc_value, "thread", event.thread and event.thread.name)


def _record_last_error() -> None:
    """Records the uncaught error of a script that has replaced sys.excepthook."""
    if not hasattr(sys, "ps1") and "pytest" not in sys.modules:  # these two set it and go on
        record(getattr(sys, "last_value", None), "uncaught")


class _Handling:
    """Notices, from the watchdog, an exception whose `except` or `finally` block takes long."""

    def __init__(self) -> None:
        self._seen = self._recorded = 0  # ids: an exception would keep its frames' tensors alive

    def check(self) -> None:
        error = other_threads.error_of(threads.training().ident)
        current = 0 if error is None or isinstance(error, _NO_FAILURE) else id(error)
        place = active().place
        if self._recorded and not current and place and place.rank is not None:
            active().observe(Resumed(rank=place.rank, after="exception"))
            self._recorded = 0
        is_lasting = current and current == self._seen
        if is_lasting and current != self._recorded:
            record(error, "handling")
            self._recorded = current
        self._seen = current


INTEGRATION = Integration("process.exceptions", {"sys": _attach})
