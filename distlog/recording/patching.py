"""Attaches hooks to other libraries. A hook that cannot attach says why, and the rest work."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import wrapt

from distlog.events.job import Unavailable
from distlog.recording import recorder
from distlog.recording.guard import guarded, survive

F = TypeVar("F", bound=Callable[..., Any])
Wrapper = Callable[[Any], Callable[..., Any]]  # takes the original, returns its replacement
# warnings and logging skip a frame if its file name holds both of the last two words.
WRAPPER_FILE = "<distlog wrapper, skipped like importlib._bootstrap>"
OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, WRAPPER_FILE)
_ENDS = (".py", "", ".pyc")


def when_imported(name: str, attach: Callable[[Any], object]) -> None:
    def hook(module: Any) -> None:
        # An exception here would fail the user's import.
        where = f"{attach.__module__}.{attach.__name__}"
        try:
            attach(module)
        except (AttributeError, ImportError) as error:
            _unavailable(where, error)
        except Exception as error:
            survive(error, where)

    def check_that_it_exists(package: Any) -> None:
        # Without importing it. A module that a later version has moved would fail in silence.
        paths = [os.path.join(folder, *inner) for folder in getattr(package, "__path__", ())]
        if paths and not any(os.path.exists(path + end) for path in paths for end in _ENDS):
            _unavailable(name, "this version has no such module")

    top, *inner = name.split(".")
    wrapt.register_post_import_hook(hook, name)
    if inner:
        wrapt.register_post_import_hook(guarded(check_that_it_exists), top)


def _unavailable(hook: str, reason: object) -> None:
    recorder.active().observe(Unavailable(hook=hook, reason=str(reason)))


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replaces a function with a plain function: wrapt's proxies cannot be pickled or copied."""
    try:
        original = getattr(owner, name)
    except AttributeError as error:
        _unavailable(f"{owner.__name__}.{name}", error)
        return
    replacement = functools.wraps(original)(transparent(wrapper(original)))
    if inspect.ismodule(owner):
        replacement.__module__ = owner.__name__  # where pickle will look for it
    setattr(owner, name, replacement)


def transparent(function: F) -> F:
    """Makes `stacklevel=` skip a wrapper, so that a warning still names the user's line."""
    function.__code__ = function.__code__.replace(co_filename=WRAPPER_FILE)
    return function


def wrap_family(base: type, name: str, wrapper: Wrapper) -> None:
    """Wraps a method in `base` and wherever a subclass defines it, now or later."""
    seen: set[int] = set()

    def wrap_own(cls: type) -> None:
        if inspect.isfunction(vars(cls).get(name)):
            wrap(cls, name, wrapper)

    def wrap_tree(cls: type) -> None:
        if id(cls) not in seen:
            seen.add(id(cls))
            wrap_own(cls)
            subclasses: list[type] = cls.__subclasses__()
            for subclass in subclasses:
                wrap_tree(subclass)

    earlier = vars(base).get("__init_subclass__")

    def init_subclass(cls: Any, /, **kwargs: Any) -> None:
        if earlier:
            earlier.__func__(cls, **kwargs)
        else:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        wrap_own(cls)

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
    except (TypeError, ValueError):
        return {}
    bound.apply_defaults()
    return dict(bound.arguments)


def never_compile(function: F, nor_callees: bool = True) -> F:
    """Keeps Dynamo out of a hook that eager code calls between two compiled graphs."""
    with contextlib.suppress(KeyError, AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if nor_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function
