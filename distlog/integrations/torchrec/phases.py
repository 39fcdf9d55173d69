"""Times a pipeline's phases, which TorchRec names for the profiler, during one `progress()`."""

import collections
import contextlib
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from distlog.events.measured import Phases
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.recorder import active

_NAME = re.compile(r"## (\w+)")


@contextlib.contextmanager
def timed(pipeline: Any) -> Iterator[None]:
    """Swaps `record_function` for this call alone, so that other steps pay nothing."""
    clock = _Clock()
    originals = _start(pipeline, clock) or {}
    try:
        yield
    finally:
        for module, original in originals.items():
            vars(module)["record_function"] = original
    if not INTEGRATION.is_disabled:
        _finish(clock)


@guarded
def _start(pipeline: Any, clock: "_Clock") -> dict[Any, Any]:
    if INTEGRATION.is_disabled:
        return {}
    modules = {sys.modules.get(cls.__module__) for cls in type(pipeline).__mro__}
    originals = {m: m.record_function for m in modules if m and hasattr(m, "record_function")}
    for module, original in originals.items():
        vars(module)["record_function"] = clock.around(original)
    return originals


@guarded
def _finish(clock: "_Clock") -> None:
    clock.switch()
    active().observe(Phases(phases_ms={k: round(s * 1000, 3) for k, s in clock.seconds.items()}))


class _Clock:
    """Charges each moment to the innermost phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._open = ["other"]
        self._since = time.perf_counter()
        self._thread = threading.get_ident()

    def switch(self) -> None:
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now

    def around(self, original: Any) -> Any:
        is_compiling = sys.modules["torch"].compiler.is_compiling

        def record_function(*args: Any, **kwargs: Any) -> Any:
            context = original(*args, **kwargs)
            if is_compiling() or threading.get_ident() != self._thread:
                return context
            named = _NAME.match(str(args[0])) if args else None
            return self._phase(named[1], context) if named else context

        return record_function

    @contextlib.contextmanager
    def _phase(self, name: str, context: Any) -> Iterator[Any]:
        self.switch()
        self._open.append(name)
        try:
            with context as entered:
                yield entered
        finally:
            self.switch()
            self._open.pop()


INTEGRATION = Integration.called_by_others("torchrec.phases", "torchrec")
