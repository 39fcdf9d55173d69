"""Records `logging` records, without a handler.

A handler on the root logger would turn the script's `basicConfig()` into a no-op, miss loggers that
do not propagate, and go when the script clears its handlers.

A record of built-in values on its way to plain handlers is formatted here, at once. Any other waits
for the script's handlers, and takes the text that they made, with whatever they masked.
"""

import logging
import sys
from threading import get_ident
from typing import Any

from distlog.events.job import Log
from distlog.integrations.logs import handlers, inert, origins, pending, records
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap, wrap_family
from distlog.recording.recorder import active

_DATA_CHANNELS = ("torch.__trace",)  # structured compiler traces, with empty messages
_FILTERS_MAY_REPLACE = sys.version_info >= (3, 12)


class _LoggingLine(pending.PendingLine):
    def __init__(self, record: logging.LogRecord, is_replay: bool) -> None:
        self.is_inert = records.is_inert(record)
        message = records.message(record) if self.is_inert else None
        super().__init__(record.levelno, message, is_replay)
        self.record, self.msg, self.args = record, record.msg, record.args
        self.origin = record.created, record.lineno
        self.last_handler: logging.Handler | None = None
        # What filters and formatters add, such as the rank, would keep equal lines apart.
        self._extra = records.extra_names(record)

    def saw_message(self, record: logging.LogRecord, message: str) -> None:
        is_unchanged = record.msg is self.msg and record.args is self.args
        if record is not self.record and not is_unchanged:  # a formatter may work on a copy
            return
        self.latest = message
        if self.original is None:
            self.original = message
        elif message != self.original and (self.is_inert or not is_unchanged):
            self.rewritten.append(message)

    def describe(self) -> Log:
        record = self.record
        is_changed = record.msg is not self.msg or record.args is not self.args
        if is_changed and not self.rewritten:  # by a filter, and nothing has formatted it since
            self.saw_message(record, records.text(record))
        # A record with a getMessage of its own is seen only through what a formatter leaves on it.
        message = self.original or vars(record).get("message") or records.text(record)
        return records.describe(record, message, self._extra)


def _attach(module: Any) -> None:
    origins.mark(module.Handler.handle)
    wrap(module.LogRecord, "getMessage", _wrap_get_message)
    wrap_family(module.Handler, "format", _wrap_format)
    code = module.Logger.handle.__code__
    if code.co_filename == module.__file__:
        # In its place and under its name: bridges to loguru find the call site by counting frames.
        _handle.__code__ = _handle.__code__.replace(
            co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=code.co_firstlineno
        )
        module.Logger.handle = _handle
    else:  # another library has replaced it, and has to stay
        wrap(module.Logger, "callHandlers", _wrap_call_handlers)


def _handle(self: logging.Logger, record: logging.LogRecord) -> None:
    if self.disabled or not (verdict := self.filter(record)):
        return
    if _FILTERS_MAY_REPLACE and isinstance(verdict, logging.LogRecord):
        record = verdict
    line = _begin(self, record)
    try:
        self.callHandlers(record)
    finally:
        if line:
            line.end()


def _wrap_call_handlers(original: Any) -> Any:
    def call_handlers(*args: Any, **kwargs: Any) -> Any:
        line = _begin(*args) if len(args) == 2 else None
        try:
            return original(*args, **kwargs)
        finally:
            if line:
                line.end()

    return call_handlers


def _wrap_get_message(original: Any) -> Any:
    def get_message(self: Any, *args: Any, **kwargs: Any) -> Any:
        message = original(self, *args, **kwargs)
        if pending.by_thread and type(line := pending.current()) is _LoggingLine:
            line.saw_message(self, message)
        return message

    return get_message


def _wrap_format(original: Any) -> Any:
    def format(*args: Any, **kwargs: Any) -> Any:
        line = pending.current() if pending.by_thread else None
        if not line or line.is_formatting:  # only the outermost call gives what is shown
            return original(*args, **kwargs)
        line.is_formatting = True
        try:
            output = original(*args, **kwargs)
        finally:
            line.is_formatting = False
        _saw_output(line, output, *args, *kwargs.values())
        return output

    return format


@guarded
def _saw_output(
    line: pending.PendingLine, output: object, handler: Any, record: Any, *rest: Any
) -> None:
    if not isinstance(output, str) or not isinstance(record, logging.LogRecord):
        return
    # A handler may also be writing out older records. A copy, or loguru's, is this line's.
    if line.origin and record.created >= line.origin[0] and record.lineno == line.origin[1]:
        if not handlers.hand_to_listener(handler, record, line):
            line.outputs.append((line.latest, output))
        if isinstance(line, _LoggingLine) and handler is line.last_handler:
            line.release(pending.CALL)  # before it writes, which may hang or abort the process


def _begin(logger: logging.Logger, record: logging.LogRecord) -> pending.PendingLine | None:
    """Records the line now if it can, which is before a handler has had the chance to hang."""
    try:
        recorder, level = active(), record.levelno
        if level < recorder.settings.level or (not logger.propagate and _is_muted(logger)):
            return None
        # A queue's listener hands on records that were recorded where they were logged.
        process, thread = record.process, record.thread
        if process != recorder.pid and process is not None:
            return None
        if (thread != get_ident() and thread is not None) or "message" in record.__dict__:
            return None
        last, may_mask, skips_filter = handlers.survey(logger, level)
        needs_showing = level < logging.INFO and pending.needs_showing(level)
        if needs_showing and not last:
            return None
        is_replay = origins.is_replay(sys._getframe(2))
        if skips_filter and not last and not is_replay:
            message = records.by_type(record.msg, inert.without_text(record.args))
        elif is_replay or may_mask or needs_showing or not records.is_inert(record):
            line = _LoggingLine(record, is_replay)
            line.last_handler = last
            line.begin()
            line.came_as(line.original or "", is_warning=record.name == "py.warnings")
            return line
        else:
            message = records.message(record)
        log = records.describe(record, message, records.extra_names(record))
        pending.record(recorder, log, level, recorder.core.step)
    except Exception as error:
        survive(error, "recording a logging record")
    return None


def _is_muted(logger: logging.Logger) -> bool:
    """torch and TorchRec feed Meta's Scuba through such loggers, with str() of whole models."""
    return logger.name in _DATA_CHANNELS or "-NullHandler" in logger.name


INTEGRATION = Integration(
    "logs.logging", {"logging": _attach, "logging.handlers": handlers.watch_listeners}
)
