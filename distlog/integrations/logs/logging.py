"""Records `logging` records, without a handler.

A handler on the root logger would turn the script's `basicConfig()` into a no-op, miss loggers that
do not propagate, and go when the script clears its handlers.

A record of built-in values is formatted here. Any other waits for the script's own handlers, and
takes the text that one of them made.
"""

import logging
import re
import sys
import threading
from typing import Any

from distlog.events.codec import SCALARS
from distlog.events.job import Log
from distlog.integrations.logs import inert, origins
from distlog.interruptions import ignoring, pass_on
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap
from distlog.recording.recorder import active
from distlog.settings import LEVELS

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_USUAL_FIELDS = len(_STANDARD) - 2  # the last two come only with formatting
_DATA_CHANNELS = ("torch.__trace",)  # structured compiler traces, with empty messages
_FILTERS_MAY_REPLACE = sys.version_info >= (3, 12)
_PLACEHOLDER = re.compile(r"%(?:\(([^)]*)\))?([-#0 +]*\d*(?:\.\d*)?[hlL]?[a-zA-Z%])")


class _Waiting:
    """A record on its way through the script's handlers."""

    def __init__(self, record: logging.LogRecord) -> None:
        self.record, self.msg, self.args = record, record.msg, record.args
        self.message: str | None = None


_waiting: dict[int, _Waiting] = {}  # by thread


def _attach(module: Any) -> None:
    origins.mark(module.Handler.handle)
    wrap(module.LogRecord, "getMessage", _wrap_get_message)
    own = module.Logger.handle.__code__
    if own.co_filename == module.__file__:
        # In its place and under its name: bridges to loguru find the call site by counting frames.
        _handle.__code__ = _handle.__code__.replace(
            co_filename=own.co_filename, co_name=own.co_name, co_firstlineno=own.co_firstlineno
        )
        module.Logger.handle = _handle
    else:  # another library has replaced it, and has to stay
        wrap(module.Logger, "callHandlers", _wrap_call_handlers)


def _handle(self: logging.Logger, record: logging.LogRecord) -> None:
    if self.disabled or not (verdict := self.filter(record)):
        return
    if _FILTERS_MAY_REPLACE and isinstance(verdict, logging.LogRecord):
        record = verdict
    waiting = _begin(self, record)
    try:
        self.callHandlers(record)
    finally:
        if waiting:
            _finish(waiting)


def _wrap_call_handlers(original: Any) -> Any:
    def call_handlers(*args: Any, **kwargs: Any) -> Any:
        waiting = _begin(*args) if len(args) == 2 else None
        try:
            return original(*args, **kwargs)
        finally:
            if waiting:
                _finish(waiting)

    return call_handlers


def _wrap_get_message(original: Any) -> Any:
    def get_message(self: Any, *args: Any, **kwargs: Any) -> Any:
        message = original(self, *args, **kwargs)
        if _waiting and (waiting := _waiting.get(threading.get_ident())):
            # A formatter may work on a copy of the record.
            is_same = self is waiting.record or (
                self.msg is waiting.msg and self.args is waiting.args
            )
            if is_same and waiting.message is None:
                waiting.message = message
        return message

    return get_message


def _begin(logger: logging.Logger, record: logging.LogRecord) -> _Waiting | None:
    """Records the line now if it can, which is before a handler has had the chance to hang."""
    try:
        recorder = active()
        if record.levelno < recorder.settings.level or (not logger.propagate and _is_muted(logger)):
            return None
        if _is_passed_on(record, recorder.pid) or origins.is_replay(sys._getframe(2)):
            return None
        if _is_inert(record):
            _record(record, _message(record))
            return None
        waiting = _waiting[threading.get_ident()] = _Waiting(record)
        return waiting
    except Exception as error:
        survive(error, "recording a logging record")
        return None


@guarded
def _finish(waiting: _Waiting) -> None:
    _waiting.pop(threading.get_ident(), None)
    # A record with a getMessage of its own is seen only through what a formatter leaves on it.
    message = waiting.message or vars(waiting.record).get("message")
    _record(waiting.record, message or _by_type(waiting.msg, waiting.args))


def _is_passed_on(record: logging.LogRecord, pid: int) -> bool:
    """A queue's listener hands on records that were recorded where they were logged."""
    is_from_elsewhere = record.process not in (pid, None) or record.thread not in (
        threading.get_ident(),
        None,
    )
    return is_from_elsewhere or "message" in record.__dict__


def _is_muted(logger: logging.Logger) -> bool:
    """torch and TorchRec feed Meta's Scuba through such loggers, with str() of whole models."""
    return logger.name in _DATA_CHANNELS or "-NullHandler" in logger.name


def _is_inert(record: logging.LogRecord) -> bool:
    if type(record).getMessage is not logging.LogRecord.getMessage:  # the script's own
        return False
    if record.exc_info and not inert.is_built_in_error(_error(record)):
        return False
    if type(record.msg) is str and type(record.args) is tuple:  # the usual case, sooner
        for argument in record.args:
            if type(argument) not in SCALARS:
                break
        else:
            return True
    return inert.is_built_in((record.msg, record.args))


def _message(record: logging.LogRecord) -> str:
    try:
        return str(record.msg) % record.args if record.args else str(record.msg)
    except (
        TypeError,
        ValueError,
        LookupError,
        OverflowError,
    ) as error:  # logging reports the bad format
        pass_on(error)
        return f"{record.msg} % {record.args}"


def _by_type(msg: object, args: Any) -> str:
    """One placeholder at a time, since `%d` takes no stand-in."""
    text, values = str(inert.stand_in(msg)), inert.stand_in(args)
    in_order = iter(values if type(values) is tuple else [values])

    def fill(match: re.Match[str]) -> str:
        name, form = match.groups()
        if form == "%":
            return "%"
        value = (
            values.get(name, match[0])
            if name and type(values) is dict
            else next(in_order, match[0])
        )
        with ignoring(TypeError, ValueError, OverflowError):
            return f"%{form}" % (value,)
        return str(value)

    return _PLACEHOLDER.sub(fill, text) if values else text


def _error(record: logging.LogRecord) -> BaseException | None:
    return record.exc_info[1] if isinstance(record.exc_info, tuple) else None


def _record(record: logging.LogRecord, message: str) -> None:
    recorder, level, site = active(), record.levelname, f"{record.filename}:{record.lineno}"
    log = Log(level=level, message=message, source="logging", logger=record.name, site=site)
    is_unusual = len(record.__dict__) > _USUAL_FIELDS or record.exc_info or record.stack_info
    if is_unusual or level not in LEVELS:
        _add_details(log, record)
    elif (spool := recorder.spool) and record.levelno < logging.ERROR:
        spool.write(Log.kind, log, recorder.steps.number, True)  # as `observe` would, but sooner
        return
    recorder.observe(log)


def _add_details(log: Log, record: logging.LogRecord) -> None:
    extra = {name: value for name, value in vars(record).items() if name not in _STANDARD}
    log.levelno = None if record.levelname in LEVELS else record.levelno
    log.extra = inert.extra_fields(extra) or None
    log.traceback = record.stack_info
    if (error := _error(record)) is not None:
        log.traceback = record.exc_text or inert.traceback_text(error)


INTEGRATION = Integration("logs.logging", {"logging": _attach})
