"""Tells weights from an optimizer's state and from all else that a job saves.

It goes by types and keys alone, so that none of the job's code runs.
"""

import collections
import itertools
import os
import re
import sys
import zlib
from typing import Any, NamedTuple

from distlog.events.timing import NO_WEIGHTS, OPTIMIZER, WEIGHTS
from distlog.interruptions import ignoring

_PARAMETER_KEY = re.compile(r".*\.(weight|bias)|bias")
# Tensors count as weights under a name such as `model`, `ema_state_dict` or `ckpt-12`.
_NAME_OF_WEIGHTS = re.compile(
    r"(.*[_.-])?(model|module|net|weights|params|state_dict|ckpt|checkpoint)"
    r"([_.=-]|\d|state|of|rank|step|epoch)*",
    re.IGNORECASE,
)
# Gradients and moments are kept under their parameters' keys, so only their own name tells.
_NAME_OF_OTHER_TENSORS = re.compile(
    r"(?<![a-z])(grad(ient)?s?|activations?|opt(im(izer)?)?|scheduler|scaler|rng)(?![a-z])",
    re.IGNORECASE,
)
_STATE_PATH = re.compile(
    r"((ckpt|checkpoint)[^/]*(/[^/]*)?|/training_args\.bin|/random_states_\d+\.pkl)$", re.IGNORECASE
)
# These keep the look to a few milliseconds, also at a data set of millions of samples.
_MAX_KEYS, _MAX_ITEMS, _MAX_CONTAINERS, _MAX_DEPTH = 64, 8, 100, 4


class SavedContents(NamedTuple):
    holds: str
    is_state: bool
    keys_digest: int | None = None


def is_named_like_state(path: str) -> bool:
    return bool(_STATE_PATH.search(path))


def contents_of(saved: object, path: str) -> SavedContents:
    holds, is_state = NO_WEIGHTS, is_named_like_state(path)
    waiting = collections.deque([(os.path.splitext(os.path.basename(path))[0], saved, 0)])
    for _ in range(_MAX_CONTAINERS):
        if not waiting:
            break
        name, value, depth = waiting.popleft()
        fields = _fields(value)
        if "param_groups" in fields:  # its state may hold parameters, or be keyed by their names
            holds, is_state = OPTIMIZER, True
        elif _is_weights(name, value, fields):
            return SavedContents(WEIGHTS, True, _digest(fields))
        elif depth < _MAX_DEPTH:
            is_state = is_state or any(key.endswith("state_dict") for key in fields)
            inner = [(key, item) for key, item in fields.items() if _may_hold_more(item)]
            waiting += [
                (key, item, depth + 1)
                for key, item in inner
                if not _NAME_OF_OTHER_TENSORS.search(key) or "param_groups" in _fields(item)
            ]
    return SavedContents(holds, is_state)


def is_only_tensors(saved: object) -> bool:
    """Says whether this is a bare `state_dict`, with no place for a step or an optimizer."""
    return all(map(_is_tensor, _fields(saved).values()))


def _is_weights(name: str, value: object, fields: dict[str, Any]) -> bool:
    nn = sys.modules["torch"].nn
    if issubclass(type(value), nn.Module | nn.Parameter):
        return True
    tensors = [key for key, item in fields.items() if _is_tensor(item)]
    if tensors and "_metadata" in _attributes(value):  # what `state_dict()` returns
        return True
    if _NAME_OF_OTHER_TENSORS.search(name):
        return False
    if _NAME_OF_WEIGHTS.fullmatch(name):
        return any(not _NAME_OF_OTHER_TENSORS.search(key) for key in tensors)
    return any(map(_PARAMETER_KEY.fullmatch, tensors))


def _digest(fields: dict[str, Any]) -> int:
    """Two models may have the same keys, so the shapes of plain tensors count too."""
    plain = sys.modules["torch"].Tensor
    shapes = [
        tuple(item.shape) for item in fields.values() if type(item) is plain and not item.is_nested
    ]
    submodules = _fields(fields.get("_modules"))
    return zlib.crc32(ascii([*fields, *submodules, *shapes]).encode())


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), sys.modules["torch"].Tensor) or type(value).__name__ == "ndarray"


def _may_hold_more(value: object) -> bool:
    if _is_tensor(value):
        return issubclass(type(value), sys.modules["torch"].nn.Parameter)
    return type(value) not in (str, bytes, int, float, bool, type(None))


def _fields(value: Any) -> dict[str, Any]:
    """Returns the first entries of a dict or a list, or the first attributes of another object."""
    if type(value) in (list, tuple):
        return {str(place): item for place, item in enumerate(value[:_MAX_ITEMS])}
    entries = value if issubclass(type(value), dict) else _attributes(value)
    first = list(itertools.islice(dict.items(entries), _MAX_KEYS))
    return {key if type(key) is str else str(n): item for n, (key, item) in enumerate(first)}


def _attributes(value: object) -> dict[str, Any]:
    with ignoring(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        if type(attributes) is dict:
            return attributes
    return {}
