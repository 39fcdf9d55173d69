"""Records loguru's records through a handler that the script cannot see or remove."""

import copy
import math
import re
import sys
import types
from typing import Any

from distlog.events.job import Log
from distlog.integrations.logs import inert, masks, origins, pending
from distlog.interruptions import ignoring
from distlog.recording import recorder
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.settings import LEVELS

_HANDLER_ID = -1  # scripts rely on the ids that loguru hands out, as in logger.remove(0)


class _Handler:
    """loguru calls this handler after the script's patchers, and before the script's sinks."""

    def __init__(self, core: Any) -> None:
        self._core = core

    @property
    def levelno(self) -> int:
        """loguru builds no record below its lowest handler, and debug lines should stay free."""
        return recorder.active().settings.level or LEVELS["INFO"]

    def emit(self, record: dict[str, Any], *formatting: object) -> None:
        _begin(record, self._core)

    def stop(self) -> None:
        pass

    def update_format(self, level: str) -> None:
        pass

    def complete_queue(self) -> None:
        pass

    def tasks_to_complete(self) -> list[object]:
        return []


def _attach(loguru: Any) -> None:
    origins.mark(loguru._handler.Handler.emit, loguru._handler.Handler._queued_writer)
    wrap(type(loguru.logger), "remove", after(_add_handler))
    wrap(type(loguru.logger), "_log", _wrap_log)
    wrap(type(loguru.logger), "__repr__", _wrap_repr)
    loguru._handler.Message.__init__ = _saw_output
    _add_handler(None, loguru.logger)


def _wrap_repr(original: Any) -> Any:
    """loguru's tracebacks show the logger, with its handlers."""

    def shown(*args: Any, **kwargs: Any) -> str:
        return re.sub(rf"<{__name__}\.[^>]*>(, )?", "", original(*args, **kwargs))

    return shown


def _wrap_log(original: Any) -> Any:
    """A call that none of the script's sinks wants is harmless, and has to stay so."""

    def log(*args: Any, **kwargs: Any) -> Any:
        outer = pending.current()
        try:
            if (harmless := _harmless_call(*args)) is None:
                return original(*(_one_frame_deeper(*args) or args), **kwargs)
            with ignoring(LookupError, AttributeError, TypeError, ValueError):  # bad format
                return original(*(_one_frame_deeper(*harmless) or args), **kwargs)
            return None
        finally:
            if (line := pending.current()) is not outer and type(line) is _LoguruLine:
                _end(line, *args)

    return log


@guarded
def _one_frame_deeper(
    logger: Any, level: Any, from_decorator: bool, options: Any, *rest: Any
) -> tuple[Any, ...]:
    """loguru counts frames to find the call site, and the wrapper and its front are two more."""
    exception, depth, *others = options
    return logger, level, from_decorator, (exception, depth + 2, *others), *rest


@guarded
def _harmless_call(
    logger: Any, level: Any, from_decorator: bool, options: Any, *rest: Any
) -> tuple[Any, ...] | None:
    """Returns arguments that can neither run code nor sync, or None if a sink wants the line."""
    if not _is_ours_alone(logger._core, level):
        return None
    exception, depth, record, lazy, colors, raw, capture, patchers, *others = options
    message, args, kwargs, *more = rest
    args = [inert.LAZY if lazy else inert.stand_in(argument) for argument in args]
    kwargs = {name: inert.LAZY if lazy else inert.stand_in(given) for name, given in kwargs.items()}
    # Patchers are the script's code too, but for that of `distlog.logger`.
    ours = [p for p in patchers if getattr(p, "__module__", None) == "distlog.recording.logger"]
    has_filter = any(sink._filter for sink in _sinks(logger._core, math.inf))
    if logger._core.patcher or len(ours) < len(patchers) or has_filter:  # each may be a mask
        args, kwargs = inert.without_text(args), inert.without_text(kwargs)
    if logger._core.patcher:
        logger = copy.copy(logger)
        logger._core = types.SimpleNamespace(**vars(logger._core) | {"patcher": None})
    options = (exception, depth, record, False, colors, raw, capture, ours, *others)
    return logger, level, from_decorator, options, inert.stand_in(message), args, kwargs, *more


def _is_ours_alone(core: Any, level: Any) -> bool:
    known = core.levels_lookup.get(level) if isinstance(level, str | int) else None
    number = known[2] if known else level if isinstance(level, int) else math.inf
    return number >= core.min_level and not _sinks(core, number)


def _sinks(core: Any, level: float) -> list[Any]:
    """Lists the script's sinks that take a line of this level."""
    return [s for key, s in core.handlers.items() if key != _HANDLER_ID and s.levelno <= level]


def _add_handler(result: object, logger: Any, *args: Any, **kwargs: Any) -> None:
    handler, core = _Handler(logger._core), logger._core
    with core.lock:
        core.handlers = {_HANDLER_ID: handler, **core.handlers}
        core.min_level = min(core.min_level, handler.levelno)


class _LoguruLine(pending.PendingLine):
    def __init__(self, record: dict[str, Any], is_replay: bool) -> None:
        super().__init__(record["level"].no, record["message"], is_replay)
        self.record, self.template = record, ""
        self.origin = 0.0, record["line"]  # a `logging` handler that is a sink gets this number
        # What filters and format functions add is theirs alone.
        self.extra = _extra_names(record)

    def saw_output(self, output: str) -> None:
        self.latest = str(self.record["message"])
        self.outputs.append((self.latest, output))

    def describe(self) -> Log:
        record, level = self.record, self.record["level"]
        message = str(record["message"])
        if message != self.original:
            self.rewritten.append(message)
        extra = inert.extra_fields({k: v for k, v in record["extra"].items() if k in self.extra})
        # loguru keeps keyword arguments in `extra` too, where a patcher's mask misses them.
        for name, value in extra.items():
            if f"{{{name}}}" in self.template:
                extra |= masks.fields_as_shown({name: value}, [f"{name}={message}"])
        error = record["exception"] and record["exception"].value
        return Log(
            level=level.name,
            levelno=None if level.name in LEVELS else level.no,
            message=self.original or "",
            source="loguru",
            logger=record["name"],
            site=f"{record['file'].name}:{record['line']}",
            traceback=inert.traceback_text(error) if error else None,
            extra=extra or None,
        )


def _extra_names(record: dict[str, Any]) -> set[str]:
    # distlog.logger adds these two, and they would keep equal lines of different ranks apart.
    current, extra = recorder.active(), record["extra"]
    position = {"rank": current.place and current.place.rank, "step": current.steps.number}
    added = {k for k, v in position.items() if type(extra.get(k)) is type(v) and extra.get(k) == v}
    return set(extra) - added


@guarded
def _begin(record: dict[str, Any], core: Any) -> None:
    """Records the line now if it can, which is before a sink has had the chance to hang."""
    level = record["level"].no
    if not recorder.current or level < recorder.current.settings.level:
        return
    is_replay = origins.is_replay(sys._getframe(2))
    line = _LoguruLine(record, is_replay)
    may_be_masked = bool(line.extra) or any(map(_may_mask, _sinks(core, level)))
    if is_replay or may_be_masked or pending.needs_showing(level):
        line.begin()
    else:
        line.store()


def _may_mask(sink: Any) -> bool:
    is_logging_handler = type(sink._sink).__name__ == "StandardSink"
    return sink._filter is not None or sink._is_formatter_dynamic or is_logging_handler


@guarded
def _end(line: _LoguruLine, *args: Any) -> None:
    """`args` are those of `_log`, whose fifth is the message as the script gave it."""
    try:
        if len(args) > 4 and type(args[4]) is str:
            line.template = args[4]
        line.came_as(line.template)
    finally:
        line.end()


@guarded
def _saw_output(message: str, *args: Any) -> None:
    """loguru makes one `Message` of what a sink is about to get."""
    if type(line := pending.current()) is _LoguruLine:
        line.saw_output(str.__str__(message))


INTEGRATION = Integration("logs.loguru", {"loguru": _attach})
