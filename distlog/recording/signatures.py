"""Builds a function with another function's very parameters, to stand in front of its wrapper.

Scripts read `__code__.co_varnames` and `__defaults__`, which no attribute can fake. The target
cannot tell the difference: each named parameter gets the value that it would have got, and the
other arguments are passed on as they were given.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

_SOURCE = """
def define(_wrapper_, _target_, _dynamo_):
    def front({parameters}):
        return (_target_ if _dynamo_.is_tracing() else _wrapper_)({arguments})
"""

_fronts: weakref.WeakSet[FunctionType] = weakref.WeakSet()


# cloudpickle and dill store a script's class with its methods, and a front with all that it holds.
# These two then turn into plain values, so the loaded front only calls its target.
class _Wrapper(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (vars(self.func)["__wrapped__"],)


class _Dynamo:
    def __init__(self) -> None:
        # `bool()` is False. Once Dynamo is imported, torch's own function takes its place.
        self.is_tracing: Callable[[], bool] = bool

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"is_tracing": bool}


DYNAMO = _Dynamo()


def front_of(
    wrapper: Callable[..., Any], target: FunctionType, file: str, is_pickled_by_name: bool
) -> FunctionType:
    """The front calls `wrapper`. In code that Dynamo traces it calls `target`, and adds nothing."""
    parameters, arguments = _spelled_out(target.__code__)
    module = compile(_SOURCE.format(parameters=parameters, arguments=arguments), file, "exec")
    code = _defined_in(_defined_in(module)).replace(co_name=target.__code__.co_name)
    held = wrapper if is_pickled_by_name else _Wrapper(wrapper)  # the first is quicker to call
    values = {"_wrapper_": held, "_target_": target, "_dynamo_": DYNAMO}
    closure = tuple(CellType(values[name]) for name in code.co_freevars)
    front = FunctionType(code, target.__globals__, None, target.__defaults__, closure)
    front.__kwdefaults__ = target.__kwdefaults__
    functools.update_wrapper(front, target)
    _fronts.add(front)
    return front


def target_of(function: Any) -> Any:
    """Returns what a front stands in for, and anything else as it is."""
    return function.__wrapped__ if _is_front(function) else function


def wrapper_of(function: Any) -> Any:
    """Returns the wrapper behind a front, and anything else as it is."""
    if not _is_front(function):
        return function
    held = inspect.getclosurevars(function).nonlocals["_wrapper_"]
    return held.func if isinstance(held, _Wrapper) else held


def _is_front(function: Any) -> bool:
    return inspect.isfunction(function) and function in _fronts


def _spelled_out(code: CodeType) -> tuple[str, str]:
    """Returns the text of the code's parameters, and that of a call which passes them all on."""
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    more_positional = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    more_keywords = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []

    parameters = [*positional, *more_positional]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if keywords and not more_positional:
        parameters.append("*")
    parameters += [*keywords, *more_keywords]
    by_name = [f"{name}={name}" for name in keywords]
    arguments = [*positional, *more_positional, *by_name, *more_keywords]
    return ", ".join(parameters), ", ".join(arguments)


def _defined_in(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
