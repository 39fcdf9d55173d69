"""Observes calls of chosen modules through their class's `__call__`.

Instance hooks and a wrapped `forward` break TorchScript, pickling and deepcopy. This leaves the
instance as it is, and steps aside under fx, torch.export and torch.compile.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from distlog.recording.guard import guarded, survive
from distlog.recording.patching import LIBRARIES, between_graphs, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import is_fx_tracing, never_compile

FAILED = object()
# Called with the module and its arguments. It may return a function for the output, or for FAILED.
# It must ask `is_tracing` before it acts, and should first rule out what it can more cheaply.
Observer = Callable[[Any, Any, Any], Callable[[Any], None] | None]

_observed: dict[int, tuple[type, list[Observer]]] = {}
_patched: weakref.WeakSet[type] = weakref.WeakSet()
_for_all_steps: set[int] = set()  # the ids of the modules that are observed in every step


def observe(
    module: Any, observer: Observer, first: bool = False, only_compared: bool = False
) -> None:
    """With `only_compared`, the observer need not be called outside the compared steps."""
    if id(module) not in _observed:
        cls = _class_to_patch(type(module))
        _patch(cls)
        _observed[id(module)] = cls, []
        weakref.finalize(module, _forget, id(module)).atexit = False
    if not only_compared:
        _for_all_steps.add(id(module))
    observers = _observed[id(module)][1]
    observers.insert(0 if first else len(observers), observer)


def _forget(module_id: int) -> None:
    _observed.pop(module_id, None)
    _for_all_steps.discard(module_id)


def is_tracing() -> bool:
    """Says whether torch traces this call. The answer is yes if this torch cannot tell."""
    torch = sys.modules["torch"]
    try:
        return bool(
            torch.compiler.is_compiling()
            or is_fx_tracing()
            or torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )
    except AttributeError as error:
        survive(error, "telling whether torch is tracing")
        return True


def in_backward() -> bool:
    return sys.modules["torch"]._C._current_graph_task_id() != -1


def reader_of_backward_pass() -> Callable[[], int]:
    """The reader returns the id of the backward pass that its thread works for, or -1."""
    return sys.modules["torch"]._C._current_graph_task_id


def _class_to_patch(cls: type) -> type:
    """A library's base class, such as DDP, serves too. A script's may be pickled by value."""
    plain_module = sys.modules["torch"].nn.Module
    for base in cls.__mro__:
        is_of_library = base.__module__.startswith(LIBRARIES) and issubclass(base, plain_module)
        if is_of_library and base is not plain_module:
            return base
        if "__call__" in vars(base):  # it may never call its base's
            break
    return cls


def _patch(cls: Any) -> None:
    import torch

    base, is_compiling = torch.nn.Module, torch.compiler.is_compiling
    if cls in _patched or cls is base:  # a bare container is never called
        return
    _patched.add(cls)
    has_its_own = "__call__" in vars(cls)

    def wrapper(original: Any) -> Any:
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # An inherited one is looked up now: fx replaces it, and a subclass may mix in another.
            call = original.__get__(self) if has_its_own else super(cls, self).__call__
            if is_compiling() or not (id(self) in _for_all_steps or active().steps.compared):
                return call(*args, **kwargs)
            waiting = _before(cls, self, args, kwargs)
            if not waiting:
                return call(*args, **kwargs)
            output = FAILED
            try:
                output = call(*args, **kwargs)
                return output
            finally:
                _after(waiting, output)

        return between_graphs(__call__)

    never_compile(_before)
    never_compile(_after)
    wrap(cls, "__call__", wrapper)


def observe_forward(cls: Any, observer: Observer) -> None:
    """Suits only a library's wrapper class, which TorchScript never compiles."""
    is_compiling = sys.modules["torch"].compiler.is_compiling
    before = guarded(observer)

    def wrapper(original: Any) -> Any:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not (after := before(self, args, kwargs)):
                return original(self, *args, **kwargs)
            output = FAILED
            try:
                output = original(self, *args, **kwargs)
                return output
            finally:
                _after([after], output)

        return between_graphs(forward)

    never_compile(before)
    never_compile(_after)
    wrap(cls, "forward", wrapper)


def _before(cls: type, module: Any, args: Any, kwargs: Any) -> list[Callable[[Any], None]]:
    waiting = []
    owner, observers = _observed.get(id(module), (None, ()))
    try:
        if owner is cls:
            for observer in observers:
                if after := observer(module, args, kwargs):
                    waiting.append(after)
    except Exception as error:
        survive(error, "observing a module's input")
    return waiting


def _after(waiting: list[Callable[[Any], None]], output: Any) -> None:
    for after in waiting:
        try:
            after(output)
        except Exception as error:
            survive(error, "observing a module's output")
