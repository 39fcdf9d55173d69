"""Tells what the script's `logging` handlers may do to a record, also those behind a queue."""

import logging
import os
import weakref
from collections import OrderedDict
from typing import Any

from distlog.integrations.logs import pending
from distlog.recording.guard import guarded
from distlog.recording.patching import after, wrap

_PLAIN_FORMATTERS = (type(None), logging.Formatter)
_LISTENER = "a queue's listener"
_MAX_QUEUED = 100_000  # a full queue drops records, whose lines nothing would ever take
_listeners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by queue's id
_queued: OrderedDict[object, pending.PendingLine] = OrderedDict()


def survey(logger: logging.Logger, level: int) -> tuple[logging.Handler | None, bool, bool]:
    """Looks at the handlers that would get a record of this level.

    It returns the last of them, whether any of them may mask the record, and whether a handler with
    filters is passed over.
    """
    last, may_mask, skips_filter, has_any = None, False, False, False
    ancestor: logging.Logger | None = logger
    while ancestor:
        for handler in ancestor.handlers:
            has_any = True
            if level >= handler.level:
                last, may_mask = handler, may_mask or _may_mask(handler)
            elif getattr(handler, "filters", None):
                skips_filter = True
        ancestor = ancestor.parent if ancestor.propagate else None
    if not has_any and logging.lastResort and level >= logging.lastResort.level:
        return logging.lastResort, _may_mask(logging.lastResort), False
    return last, may_mask, skips_filter


def _may_mask(handler: Any) -> bool:
    module = type(handler).__module__
    if module != "logging" and (module != "logging.handlers" or _listener_masks(handler)):
        return True
    return bool(handler.filters) or type(handler.formatter) not in _PLAIN_FORMATTERS


def _listener_of(handler: Any) -> Any:
    listener = _listeners.get(id(vars(handler).get("queue"))) if _listeners else None
    return listener if listener and listener._thread else None


def _listener_masks(handler: Any) -> bool:
    listener = _listener_of(handler)
    return bool(listener) and any(map(_may_mask, listener.handlers))


def hand_to_listener(handler: Any, record: logging.LogRecord, line: pending.PendingLine) -> bool:
    """Has the line wait for the handlers behind a queue, if these decide what is shown of it."""
    is_up_to_them = pending.needs_showing(record.levelno) or _listener_masks(handler)
    if not is_up_to_them or not _listener_of(handler) or _key(record) in _queued:
        return False
    line.holders.append(_LISTENER)
    _queued[_key(record)] = line
    if len(_queued) > _MAX_QUEUED:
        _queued.popitem(last=False)
    return True


def _key(record: logging.LogRecord) -> tuple[float, int | None, int]:
    """Identifies a record by its fields, since the queue carries only a copy of it."""
    return record.created, record.thread, record.lineno


def watch_listeners(module: Any) -> None:
    wrap(module.QueueListener, "start", after(_note_listener))
    wrap(module.QueueListener, "handle", _wrap_handle)
    os.register_at_fork(after_in_child=_listeners.clear)  # their threads stay behind


def _note_listener(result: None, listener: Any) -> None:
    _listeners[id(listener.queue)] = listener


def _wrap_handle(original: Any) -> Any:
    def handle(*args: Any, **kwargs: Any) -> Any:
        line = _take(*args, *kwargs.values()) if _queued else None
        try:
            return original(*args, **kwargs)
        finally:
            if line:
                pending.leave()
                line.release(_LISTENER)

    return handle


@guarded
def _take(listener: Any, record: Any, *rest: Any) -> pending.PendingLine | None:
    line = _queued.pop(_key(record), None) if isinstance(record, logging.LogRecord) else None
    if line:
        line.begin()
    return line
