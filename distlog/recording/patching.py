"""Wraps other libraries' functions.

A wrapper takes `*args, **kwargs`, passes them on as they are and returns the original's result, so
that a new argument upstream breaks nothing. The job sees a front with the target's signature.
"""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from distlog.interruptions import ignoring, pass_on
from distlog.recording import dynamo, signatures
from distlog.recording.guard import guarded
from distlog.recording.hot.core import Core
from distlog.recording.integration import unavailable
from distlog.recording.recorder import active
from distlog.recording.timeline import Timeline
from distlog.recording.torch_versions import never_compile

F = TypeVar("F", bound=Callable[..., Any])
Wrapper = Callable[[Any], Callable[..., Any]]  # takes the original, returns its replacement
# warnings and logging skip a frame if its file name holds both of the last two words.
WRAPPER_FILE = "<distlog wrapper, skipped like importlib._bootstrap>"
# cloudpickle and dill store the code of a script's class, and with it the file name of a front.
_PICKLED_FILE = "<front, skipped like importlib._bootstrap>"
LIBRARIES = ("torch.", "torchrec.")
WRAPPER_FILES = (WRAPPER_FILE, _PICKLED_FILE)
OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, *WRAPPER_FILES)


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replaces a function with a plain function: wrapt's proxies cannot be pickled or copied."""
    try:
        original = getattr(owner, name)
    except AttributeError as error:
        pass_on(error)
        unavailable(f"{owner.__name__}.{name}", error)
        return
    replacement = _replacement(owner, original, wrapper)
    if inspect.isbuiltin(original) and inspect.ismodule(owner):
        replacement = functools.update_wrapper(Unbound(replacement, name), original)
    # A pickler that does not find it under these names stores the wrapper's code.
    if inspect.ismodule(owner):
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    else:
        replacement.__module__ = owner.__module__
        replacement.__qualname__ = f"{owner.__qualname__}.{name}"
    setattr(owner, name, replacement)


def _is_pickled_by_value(owner: Any) -> bool:
    if not inspect.isclass(owner):
        return False
    return owner.__module__ in ("__main__", "__mp_main__") or "<locals>" in owner.__qualname__


def _replacement(owner: Any, original: Any, wrapper: Wrapper) -> Any:
    # A second wrapper of a target goes behind one front with the first.
    target = signatures.target_of(original)
    call = wrapper(signatures.wrapper_of(original))
    if call.__code__.co_filename != WRAPPER_FILE:  # else the wrapper has told Dynamo what to skip
        dynamo.hide(transparent(call))
    functools.update_wrapper(call, target)
    if not inspect.isfunction(target):
        return call
    if _is_pickled_by_value(owner):
        front = signatures.front_of(call, target, _PICKLED_FILE, False)
    else:  # a script may still ask cloudpickle to store a module of its own by value
        home = owner.__name__ if inspect.ismodule(owner) else owner.__module__
        front = signatures.front_of(call, target, WRAPPER_FILE, home.startswith(LIBRARIES))
    dynamo.hide(front)
    return front


def before(observe: Callable[..., object]) -> Wrapper:
    """A wrapper that first calls `observe`, under the guard, with the same arguments."""
    safely = guarded(observe)

    def wrapper(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            safely(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    return wrapper


def after(observe: Callable[..., object]) -> Wrapper:
    """A wrapper that then calls `observe`, under the guard, with the result and the arguments."""
    safely = guarded(observe)

    def wrapper(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            safely(result, *args, **kwargs)
            return result

        return call

    return wrapper


def before_eager(observe: Callable[..., object]) -> Wrapper:
    """Like `before`, for a function that torch.compile may trace. There it observes nothing."""
    safely = guarded(observe)

    def wrapper(original: Any) -> Any:
        torch = sys.modules["torch"]  # perhaps half imported

        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                safely(*args, **kwargs)
            return original(*args, **kwargs)

        never_compile(safely)
        return call

    return wrapper


def after_eager(observe: Callable[..., object]) -> Wrapper:
    """Like `after`, for a function that torch.compile may trace. There it observes nothing."""
    safely = guarded(observe)

    def wrapper(original: Any) -> Any:
        torch = sys.modules["torch"]  # perhaps half imported

        def call(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                safely(result, *args, **kwargs)
            return result

        never_compile(safely)
        return call

    return wrapper


class _Subscribers:
    def __init__(self, part: int | None = None) -> None:
        self.before: list[Callable[..., object]] = []
        self.after: list[Callable[..., object]] = []
        self.part = part
        self.is_for_all_steps = part is not None

    def wrapper(self, original: Any) -> Any:
        torch = sys.modules["torch"]  # perhaps half imported

        def call(*args: Any, **kwargs: Any) -> Any:
            is_wanted = self.is_for_all_steps or active().steps.compared
            if not is_wanted or torch.compiler.is_compiling():
                return original(*args, **kwargs)
            for observe in self.before:
                observe(*args, **kwargs)
            core = active().core
            outer = None if self.part is None else core.enter(self.part)
            try:
                result = original(*args, **kwargs)
            finally:
                core.leave(outer)
            for observe in self.after:
                observe(result, *args, **kwargs)
            return result

        return between_graphs(call)


_subscribers: dict[tuple[Any, str], _Subscribers] = {}


def subscribe(
    owner: type,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
    part: int | None = None,
    wrap_with: Callable[[type, str, Wrapper], None] | None = None,
    only_compared: bool = False,
) -> None:
    """Observes a method that is patched only once, however many integrations subscribe to it.

    The observers are called as by `before_eager` and `after_eager`. The call's time is charged to
    `part` of the timeline. `wrap_with` may be `wrap_family`. With `only_compared`, the observers
    need not be called outside the compared steps, which makes the other steps cheaper.
    """
    found = _subscribers.get((owner, name))
    if not found or not hasattr(owner, name):  # each subscriber is told of a missing one
        found = _subscribers[owner, name] = _Subscribers()
        (wrap_with or wrap)(owner, name, found.wrapper)
    for observers, observe in ((found.before, before), (found.after, after)):
        if observe:
            observers.append(never_compile(guarded(observe)))
    found.is_for_all_steps |= not only_compared
    if part is not None:
        found.part = part


def timed_as(part: int) -> Wrapper:
    """A wrapper that charges the call's time to a part of the rank's timeline."""
    return _Subscribers(part).wrapper


def between_graphs(wrapper: F) -> F:
    """Marks a wrapper that uses the timeline: Dynamo may compile what it wraps, and no more."""
    for hook in (active, Core.enter, Core.leave, Timeline.note_evaluation):
        never_compile(hook)
    return never_compile(transparent(wrapper), nor_callees=False)


def transparent(function: F) -> F:
    """Makes `stacklevel=` skip a wrapper, so that a warning still names the user's line."""
    if function.__code__.co_filename != WRAPPER_FILE:
        function.__code__ = function.__code__.replace(co_filename=WRAPPER_FILE)
    return function


class Unbound:
    """Stands in for a builtin. As a class attribute, a Python function would be given `self`."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return repr(vars(self)["__wrapped__"])

    @property
    def __signature__(self) -> inspect.Signature | None:
        with ignoring(ValueError):  # some builtins have none
            return inspect.signature(vars(self)["__wrapped__"])
        return None


def wrap_family(base: type, name: str, wrapper: Wrapper) -> None:
    """Wraps a method in `base` and wherever a subclass defines it, now or later."""
    seen: set[int] = set()

    def wrap_if_defined(cls: type) -> None:
        method = vars(cls).get(name)
        if inspect.isfunction(method) or type(method).__name__ == "instancemethod":  # pybind11's
            wrap(cls, name, wrapper)

    def wrap_tree(cls: type) -> None:
        if id(cls) not in seen:
            seen.add(id(cls))
            wrap_if_defined(cls)
            subclasses: list[type] = cls.__subclasses__()
            for subclass in subclasses:
                wrap_tree(subclass)

    earlier = vars(base).get("__init_subclass__")

    def init_subclass(cls: Any, /, **kwargs: Any) -> None:
        if earlier:
            earlier.__func__(cls, **kwargs)
        else:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        wrap_if_defined(cls)

    wrap_tree(base)
    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]


class Nesting(threading.local):
    """Tells the outermost of nested calls, such as a constructor and those of its bases."""

    depth = 0

    def __enter__(self) -> bool:
        self.depth += 1
        return self.depth == 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


def arguments_of(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, defaults included. Empty if the call is going to fail."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        pass_on(error)
        return {}
    bound.apply_defaults()
    return dict(bound.arguments)
