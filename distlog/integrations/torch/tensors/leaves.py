"""Finds the tensors in a module's input or output, without forcing a lazy one."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

_MAX_DEPTH, _MAX_ITEMS = 5, 256
TENSOR, LAZY, KEYED, JAGGED, KEYED_JAGGED = _KINDS = (
    "Tensor",
    "Awaitable",
    "KeyedTensor",
    "JaggedTensor",
    "KeyedJaggedTensor",
)


def kind_of(value: Any) -> str | None:
    """By class: on a lazy output, even `hasattr` waits for it."""
    cls: Any = type(value)
    return _kind_of_class(cls)


@functools.lru_cache(256)
def _kind_of_class(cls: type) -> str | None:
    ours = (base for base in cls.__mro__ if base.__module__.startswith("torch"))
    return next((base.__name__ for base in ours if base.__name__ in _KINDS), None)


def leaves(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, str, Any]]:
    """Each leaf's name, kind and value."""
    if kind := kind_of(value):
        yield name, kind, value
    elif depth < _MAX_DEPTH:
        for _, (label, item) in zip(range(_MAX_ITEMS), _children(value, type(value)), strict=False):
            yield from leaves(item, name + label, depth + 1)


def _children(value: Any, cls: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(cls, dict):
        yield from ((f"[{key}]", item) for key, item in dict.items(value))
    elif issubclass(cls, list | tuple):
        labels = [f".{field}" for field in getattr(cls, "_fields", ())]
        yield from ((labels[i] if labels else f"[{i}]", item) for i, item in enumerate(value))
    elif hasattr(cls, "__dataclass_fields__"):
        yield from (
            (f".{field}", getattr(value, field, None)) for field in cls.__dataclass_fields__
        )
    elif hasattr(cls, "record_stream"):  # one of TorchRec's Pipelineable batches
        yield from ((f".{field}", item) for field, item in getattr(value, "__dict__", {}).items())


def is_readable(tensor: Any) -> bool:
    """Says whether the tensor holds plain real numbers, in memory that is there.

    A distributed, sparse or meta tensor does not, nor one inside `vmap`, nor one whose storage a
    pipeline has freed.
    """
    torch = sys.modules["torch"]
    return (
        type(tensor).__name__ in ("Tensor", "Parameter")
        and (tensor.is_cpu or tensor.is_cuda)
        and _is_real_number(tensor.dtype)
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg())
        and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())
    )


@functools.cache
def _is_real_number(dtype: Any) -> bool:
    """Complex, quantized and packed dtypes, such as float4 and uint4, are not."""
    return bool(re.fullmatch(r"torch\.(bool|(u?int|b?float)(8|16|32|64)(_\w+)?)", str(dtype)))


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides distlog's operations from autograd, autocast, and modes such as checkpointing's."""
    torch = sys.modules["torch"]
    modes = torch._C._DisableTorchDispatch, torch._C.DisableTorchFunction
    with torch.no_grad(), torch._C._DisableAutocast(), modes[0](), modes[1]():
        yield
