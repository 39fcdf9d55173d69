"""Reads a `logging` record without running the job's code."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from distlog.events.codec import SCALARS
from distlog.events.job import Log
from distlog.integrations.logs import inert
from distlog.interruptions import ignoring, pass_on
from distlog.settings import LEVELS

_STANDARD = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_USUAL_FIELDS = len(_STANDARD) - 2  # the last two come only with formatting
_PLACEHOLDER = re.compile(r"%(?:\(([^)]*)\))?([-#0 +]*\d*(?:\.\d*)?[hlL]?[a-zA-Z%])")


def is_inert(record: logging.LogRecord) -> bool:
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


def message(record: logging.LogRecord) -> str:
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


def text(record: logging.LogRecord) -> str:
    return message(record) if is_inert(record) else by_type(record.msg, record.args)


def by_type(msg: object, args: Any) -> str:
    """Formats with stand-ins, one placeholder at a time, since `%d` takes no stand-in."""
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


def extra_names(record: logging.LogRecord) -> Iterable[str]:
    fields = record.__dict__
    return [name for name in fields if name not in _STANDARD] if len(fields) > _USUAL_FIELDS else ()


def describe(record: logging.LogRecord, text: str, extra: Iterable[str]) -> Log:
    level, site = record.levelname, f"{record.filename}:{record.lineno}"
    log = Log(level=level, message=text, source="logging", logger=record.name, site=site)
    if level not in LEVELS:
        log.levelno = record.levelno
    if extra:
        fields = vars(record)
        log.extra = inert.extra_fields({name: fields[name] for name in extra if name in fields})
    if record.exc_text:  # a filter may have left only this, masked
        log.traceback = record.exc_text
    elif record.exc_info and (error := _error(record)) is not None:
        log.traceback = inert.traceback_text(error)
    else:
        log.traceback = record.stack_info
    return log
