"""Records loguru's records through a handler that the script cannot see or remove."""

import copy
import math
import re
import sys
import types
from typing import Any

from distlog.events.job import Log
from distlog.integrations.logs import inert, origins
from distlog.interruptions import ignoring
from distlog.recording import recorder
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.settings import LEVELS

_HANDLER_ID = -1  # scripts rely on the ids that loguru hands out, as in logger.remove(0)


class _Handler:
    @property
    def levelno(self) -> int:
        """loguru builds no record below its lowest handler, and debug lines should stay free."""
        return recorder.active().settings.level or LEVELS["INFO"]

    def emit(self, record: dict[str, Any], *formatting: object) -> None:
        _record(record)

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
    _add_handler(None, loguru.logger)


def _wrap_repr(original: Any) -> Any:
    """loguru's tracebacks show the logger, with its handlers."""

    def shown(*args: Any, **kwargs: Any) -> str:
        return re.sub(rf"<{__name__}\.[^>]*>(, )?", "", original(*args, **kwargs))

    return shown


def _wrap_log(original: Any) -> Any:
    """A call that none of the script's sinks wants is harmless, and has to stay so."""

    def log(*args: Any, **kwargs: Any) -> Any:
        if (harmless := _harmless_call(*args)) is None:
            return original(*(_one_frame_deeper(*args) or args), **kwargs)
        with ignoring(LookupError, AttributeError, TypeError, ValueError):  # bad format
            return original(*(_one_frame_deeper(*harmless) or args), **kwargs)
        return None

    return log


@guarded
def _one_frame_deeper(
    logger: Any, level: Any, from_decorator: bool, options: Any, *rest: Any
) -> tuple[Any, ...]:
    """loguru counts frames to find the call site, and the wrapper is one more."""
    exception, depth, *others = options
    return logger, level, from_decorator, (exception, depth + 1, *others), *rest


@guarded
def _harmless_call(
    logger: Any, level: Any, from_decorator: bool, options: Any, *rest: Any
) -> tuple[Any, ...] | None:
    """The arguments with nothing in them that could run or sync, unless a sink wants the line."""
    if not _is_ours_alone(logger._core, level):
        return None
    exception, depth, record, lazy, colors, raw, capture, patchers, *others = options
    message, args, kwargs, *more = rest
    args = [inert.LAZY if lazy else inert.stand_in(argument) for argument in args]
    kwargs = {name: inert.LAZY if lazy else inert.stand_in(given) for name, given in kwargs.items()}
    # Patchers are the script's code too, but for that of `distlog.logger`.
    patchers = [p for p in patchers if getattr(p, "__module__", None) == "distlog.recording.logger"]
    if logger._core.patcher:
        logger = copy.copy(logger)
        logger._core = types.SimpleNamespace(**vars(logger._core) | {"patcher": None})
    options = (exception, depth, record, False, colors, raw, capture, patchers, *others)
    return logger, level, from_decorator, options, inert.stand_in(message), args, kwargs, *more


def _is_ours_alone(core: Any, level: Any) -> bool:
    known = core.levels_lookup.get(level) if isinstance(level, str | int) else None
    number = known[2] if known else level if isinstance(level, int) else math.inf
    return number >= core.min_level and not any(
        sink.levelno <= number for key, sink in core.handlers.items() if key != _HANDLER_ID
    )


def _add_handler(result: object, logger: Any, *args: Any, **kwargs: Any) -> None:
    handler, core = _Handler(), logger._core
    with core.lock:
        core.handlers = {_HANDLER_ID: handler, **core.handlers}
        core.min_level = min(core.min_level, handler.levelno)


@guarded
def _record(record: dict[str, Any]) -> None:
    current, level = recorder.current, record["level"]
    if not current or level.no < current.settings.level or origins.is_replay(sys._getframe(2)):
        return
    # distlog.logger adds these two, and they would keep equal lines of different ranks apart.
    position = {"rank": current.place and current.place.rank, "step": current.steps.number}
    extra = inert.extra_fields(record["extra"])
    extra = {k: v for k, v in extra.items() if k not in position or position[k] != v}
    error = record["exception"] and record["exception"].value
    current.observe(
        Log(
            level=level.name,
            levelno=None if level.name in LEVELS else level.no,
            message=record["message"],
            source="loguru",
            logger=record["name"],
            site=f"{record['file'].name}:{record['line']}",
            traceback=inert.traceback_text(error) if error else None,
            extra=extra or None,
        )
    )


INTEGRATION = Integration("logs.loguru", {"loguru": _attach})
