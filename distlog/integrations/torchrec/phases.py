"""Shows the timeline a pipeline's phases, which TorchRec names for the profiler."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_NAME = re.compile(r"## (\w+)")


@contextlib.contextmanager
def timed(pipeline: Any) -> Iterator[None]:
    """Swaps `record_function` for one `progress()` call, so that other steps pay nothing."""
    if INTEGRATION.is_disabled:
        yield
        return
    originals = _swap(pipeline) or {}
    try:
        with _section("other", contextlib.nullcontext()):
            yield
    finally:
        for module, original in originals.items():
            vars(module)["record_function"] = original


@guarded
def _swap(pipeline: Any) -> dict[Any, Any]:
    modules = {sys.modules.get(cls.__module__) for cls in type(pipeline).__mro__}
    originals = {m: m.record_function for m in modules if m and hasattr(m, "record_function")}
    for module, original in originals.items():
        vars(module)["record_function"] = _naming_sections(original)
    return originals


def _naming_sections(original: Any) -> Any:
    is_compiling, thread = sys.modules["torch"].compiler.is_compiling, threading.get_ident()

    def record_function(*args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        if is_compiling() or threading.get_ident() != thread:
            return context
        named = _NAME.match(str(args[0])) if args else None
        return _section(named[1], context) if named else context

    return record_function


@contextlib.contextmanager
def _section(name: str, context: Any) -> Iterator[Any]:
    core = active().core
    outer = core.enter_section(name)
    try:
        with context as entered:
            yield entered
    finally:
        core.enter_section(outer)


INTEGRATION = Integration.called_by_others("torchrec.phases", "torchrec")
