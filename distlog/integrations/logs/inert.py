"""Describes a log line's values without running the job's code or reading its device.

An object's `__str__` may reset a meter, and formatting a GPU tensor waits for the GPU.
"""

import numbers
import sys
import traceback
import types
from typing import Any

from distlog.events.codec import SCALARS, Flattener
from distlog.events.job import TRACEBACK

_CONTAINERS = (list, tuple, set, frozenset)
_VALUE_MODULES = ("datetime", "decimal", "fractions", "pathlib", "uuid")
_VALUES = {"builtins": ("bytes", "complex", "range"), "torch": ("Size", "device", "dtype")}
# These bound the time that one log call spends on nested containers and on chained exceptions.
_MAX_DEPTH, _MAX_ITEMS, _MAX_CHAIN = 8, 10_000, 10


class _Described(str):
    """Takes any format, attribute or index that was meant for the value."""

    def __format__(self, spec: str) -> str:
        return self

    def __repr__(self) -> str:
        return self

    def __getattr__(self, name: str) -> "_Described":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, key: object) -> "_Described":
        return self


LAZY = _Described("<lazy>")


def is_built_in(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in SCALARS:
        return True
    if depth >= _MAX_DEPTH:
        return False
    if kind in _CONTAINERS or kind is dict:
        items = value.items() if kind is dict else value
        return len(value) <= _MAX_ITEMS and all(is_built_in(item, depth + 1) for item in items)
    if issubclass(kind, BaseException):
        return _has_library_str(kind) and is_built_in(value.args, depth + 1)
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy":
        return issubclass(kind, sys.modules["numpy"].generic)
    return package in _VALUE_MODULES or kind.__name__ in _VALUES.get(package, ())


def _has_library_str(kind: type) -> bool:
    method = kind.__str__
    if isinstance(method, types.WrapperDescriptorType):
        return True
    return str(method.__module__).partition(".")[0] in sys.stdlib_module_names


def stand_in(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """Returns the value, with the name of its type in place of each object that is not built in."""
    kind = type(value)
    if is_built_in(value, len(inside)):
        return value
    is_within_bounds = id(value) not in inside and len(inside) < _MAX_DEPTH
    if kind in (list, tuple, dict) and is_within_bounds and len(value) <= _MAX_ITEMS:
        inside = (*inside, id(value))
        if kind is dict:
            return {stand_in(key, inside): stand_in(item, inside) for key, item in value.items()}
        return kind(stand_in(item, inside) for item in value)
    if issubclass(kind, str):
        return str.__str__(value)
    is_tensor = kind is getattr(sys.modules.get("torch"), "Tensor", None)
    if is_tensor and value.is_cpu and not value.ndim:
        return value.item()
    return _Described(f"<{kind.__name__}>")


def without_text(value: Any) -> Any:
    """Keeps only the numbers among a call's arguments, for a line that no mask of the job sees."""
    if type(value) is dict:
        return {key: _number_or_type(item) for key, item in value.items()}
    return tuple(map(_number_or_type, value)) if type(value) in (list, tuple) else ()


def _number_or_type(value: Any) -> Any:
    value = value if type(value) is _Described else stand_in(value)
    if type(value) is _Described or value is None or issubclass(type(value), numbers.Number):
        return value
    return _Described(f"<{type(value).__name__}>")


def extra_fields(extra: dict[str, Any]) -> dict[str, Any]:
    return Flattener(is_inert=True).fields(extra)


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and len(chain) < _MAX_CHAIN:
        chain.insert(0, error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def is_built_in_error(error: BaseException | None) -> bool:
    return all(map(is_built_in, _chain(error)))


def traceback_text(error: BaseException) -> str:
    if is_built_in_error(error):
        return "".join(traceback.format_exception(error))
    parts = []
    for link in _chain(error):
        text = str(link) if is_built_in(link) else ", ".join(map(str, stand_in(link.args)))
        frames = "".join(traceback.format_tb(link.__traceback__))
        parts.append(f"{TRACEBACK}\n{frames}{type(link).__name__}: {text}\n")
    return "\n".join(parts)
