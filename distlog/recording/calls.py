"""`distlog.event`, `span` and `step`. With distlog off they do nothing."""

import contextvars
import functools
import inspect
import operator
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from distlog.events.codec import MAX_NUMBER, Flattener
from distlog.events.job import BUILT_IN_PREFIXES, Span
from distlog.recording import recorder
from distlog.recording.guard import guarded, survive
from distlog.recording.steps import BY_USER
from distlog.store.progress import RUNNING

F = TypeVar("F", bound=Callable[..., Any])
_MAX_CALL_CHARACTERS = 16_000


@functools.lru_cache(1024)
def _stored_kind(kind: object) -> str:
    name = str(kind)[:190]
    return f"user.{name}" if name == "log" or name.startswith(BUILT_IN_PREFIXES) else name


def is_off() -> bool:
    """Recording counts as off inside torch.compile, where it would break the graph."""
    if recorder.current is None:
        return True
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def event(kind: str, /, **fields: Any) -> None:
    """Records one structured event. Once this returns, the event outlives the process."""
    current = recorder.current
    if current is None or ("torch._dynamo" in sys.modules and is_off()):
        return
    try:
        spool = current.spool or current.open()
        current.write_line(spool, _stored_kind(kind), fields, current.core.step)
    except Exception as error:
        survive(error, "distlog.event")


@guarded
def step(n: int) -> None:
    """Sets the step. From then on distlog no longer counts steps by itself."""
    if recorder.current is not None and not is_off():
        recorder.current.open()
        steps, number = recorder.current.steps, operator.index(n)
        if abs(number) > MAX_NUMBER:
            raise ValueError(f"step {number} is out of range")
        if (steps.source, steps.number) != (BY_USER, number):
            steps.begin(BY_USER, RUNNING, number)


# Not on the span itself: threads and tasks may share one.
_starts: contextvars.ContextVar[tuple[float, ...]] = contextvars.ContextVar("spans", default=())


class span:
    """Times a block, or decorates a function to record its arguments, outcome and duration."""

    def __init__(self, name: str) -> None:
        if callable(name):
            raise TypeError('distlog.span needs a name: write @distlog.span("name")')
        self._name = name

    def __enter__(self) -> None:
        if not is_off():
            _starts.set((*_starts.get(), time.perf_counter()))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not is_off() and (starts := _starts.get()):
            _starts.set(starts[:-1])
            _record(self._name, starts[-1], None, None, error)

    def __call__(self, function: F) -> F:
        name = self._name

        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_off():
                return function(*args, **kwargs)
            with _Call(name, function, args, kwargs) as call:
                call.result = function(*args, **kwargs)
            return call.result

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            if recorder.current is None:
                return await function(*args, **kwargs)
            with _Call(name, function, args, kwargs) as call:
                call.result = await function(*args, **kwargs)
            return call.result

        wrapper = awaited if inspect.iscoroutinefunction(function) else timed
        return cast(F, functools.wraps(function)(wrapper))


class _Call:
    def __init__(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.result: Any = None
        self._name = name
        self._arguments = _arguments(function, args, kwargs)  # now: the call may change them

    def __enter__(self) -> "_Call":
        self._start = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _record(self._name, self._start, self._arguments, self.result, error)


@guarded
def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    from distlog.recording.patching import arguments_of

    given = arguments_of(function, args, kwargs)
    given.pop("self", None)
    return Flattener(_MAX_CALL_CHARACTERS).fields(given)


@guarded
def _record(name: str, start: float, arguments: Any, result: Any, error: object) -> None:
    # Readers take the event's time as the span's end, so nothing may come between these two.
    end, end_ns = time.perf_counter(), time.time_ns()
    payload = Span(
        name=str(name),
        duration_ms=round((end - start) * 1000, 3),
        arguments=arguments,
        result=Flattener(_MAX_CALL_CHARACTERS).value(result),
        error=None if error is None else f"{type(error).__name__}: {error}",
    )
    recorder.active().emit(payload, us=end_ns // 1000)
