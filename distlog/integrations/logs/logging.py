"""Records `logging` records, without a handler.

A handler on the root logger would turn the script's `basicConfig()` into a no-op, miss loggers that
do not propagate, and go when the script clears its handlers.
"""

import logging
import sys
import traceback
from typing import Any

from distlog.events.codec import SCALARS, Flattener
from distlog.events.job import Log
from distlog.integrations.logs import origins
from distlog.recording.guard import survive
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.settings import LEVELS

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_USUAL_FIELDS = len(_STANDARD) - 2  # the last two come only with formatting
_DATA_CHANNELS = ("torch.__trace",)  # structured compiler traces, with empty messages


def _attach(module: Any) -> None:
    apply_filters = module.Filterer.filter

    def filter_and_record(self: logging.Logger, record: logging.LogRecord) -> Any:
        verdict = apply_filters(self, record)
        if verdict:
            try:
                _record(self, record if verdict is True else verdict)
            except Exception as error:
                survive(error, "recording a logging record")
        return verdict

    origins.mark(module.Handler.handle)
    module.Logger.filter = filter_and_record


def _record(logger: logging.Logger, record: logging.LogRecord) -> None:
    recorder, level = active(), record.levelname
    if record.levelno < recorder.settings.level or (not logger.propagate and _goes_nowhere(logger)):
        return
    if record.process != recorder.pid and record.process:  # a listener passes on a child's record
        return
    if origins.is_replay(sys._getframe(3)):
        return
    try:
        message = record.getMessage() if _is_safe(logger, record) else _format_unread(record)
    except Exception:  # logging reports the bad format itself
        message = f"{Flattener().value(record.msg)} % {Flattener().value(record.args)}"
    site = f"{record.filename}:{record.lineno}"
    log = Log(level=level, message=message, source="logging", logger=record.name, site=site)
    unusual = len(record.__dict__) > _USUAL_FIELDS or record.exc_info or record.stack_info
    if unusual or level not in LEVELS:
        _add_details(log, record)
    elif (spool := recorder.spool) and record.levelno < logging.ERROR:
        spool.write(Log.kind, log, recorder.steps.number, True)  # as `observe` would, but sooner
        return
    recorder.observe(log)


def _is_safe(logger: logging.Logger, record: logging.LogRecord) -> bool:
    """str() of an argument may sync a GPU. That is up to the job only if it formats the line."""
    if type(record.msg) is str and type(record.args) is tuple:
        for argument in record.args:
            if type(argument) not in SCALARS:
                break
        else:
            return True
    handlers: list[logging.Handler] = []
    owner: logging.Logger | None = logger
    while owner:
        handlers += owner.handlers
        owner = owner.parent if owner.propagate else None
    return any(
        handler and handler.level <= record.levelno and type(handler) is not logging.NullHandler
        for handler in handlers or [logging.lastResort]  # type: ignore[list-item]
    )


def _format_unread(record: logging.LogRecord) -> str:
    text, arguments = str(Flattener().value(record.msg)), Flattener().value(record.args)
    return (
        text % (tuple(arguments) if type(arguments) is list else arguments) if arguments else text
    )


def _add_details(log: Log, record: logging.LogRecord) -> None:
    extra = {name: value for name, value in vars(record).items() if name not in _STANDARD}
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    log.levelno = None if record.levelname in LEVELS else record.levelno
    log.traceback = "".join(traceback.format_exception(error)) if error else record.stack_info
    log.extra = Flattener().fields(extra) or None


def _goes_nowhere(logger: logging.Logger) -> bool:
    """torch and TorchRec feed Meta's Scuba through such loggers, with str() of whole models."""
    muted = all(type(handler) is logging.NullHandler for handler in logger.handlers)
    return logger.name in _DATA_CHANNELS or (muted and "-NullHandler" in logger.name)


INTEGRATION = Integration("logs.logging", {"logging": _attach})
