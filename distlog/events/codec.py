"""Encodes an event as a line of JSON. No value fails to encode, and none changes without a mark."""

import dataclasses
import datetime
import enum
import itertools
import math
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgspec

from distlog.events.secret_names import Secrecy, is_secret, secrecy_of
from distlog.interruptions import pass_on

MAX_EVENT_BYTES = 1 << 20
MAX_LINE_BYTES = 15 << 20  # for built-in kinds: a plan of thousands of tables is one event
MAX_NUMBER = 1 << 62  # of a sequence number, a time or a step
MAX_DEPTH = 32
MAX_ARRAY_VALUES = 256
REDACTED = "<redacted>"
SCALARS = frozenset({str, int, float, bool, type(None)})
UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_LEAST_PIN = 1000  # a smaller number under a name such as "secrets" is a count
_ADDRESS_ONLY = object.__repr__
# Fields of built-in events that hold distlog's or torch's words, never the job's. A password such
# as "postgres" or "logging" may equal one, and redacting it would change what the event means.
_OWN_WORDS = frozenset(
    [
        "after",
        "attached",
        "backend",
        "clock",
        "compute_device",
        "compute_kernel",
        "device",
        "disabled",
        "dtype",
        "dtypes",
        "function",
        "holds",
        "hook",
        "integration",
        "issuer",
        "kept",
        "launcher",
        "level",
        "limited_by",
        "method",
        "offered",
        "op",
        "origin",
        "phase",
        "phases_ms",
        "remapped_by",
        "route",
        "segment_bytes",
        "sharding_type",
        "signal",
        "source",
        "terms_ms",
        "versions",
        "waiting",
        "what",
        "where",
        "writer",
    ]
)


class Part(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    """A part is a struct inside a built-in event's data."""


class Payload(Part):
    """A payload is the data of a built-in event."""

    kind: ClassVar[str]
    essential: ClassVar[bool] = True
    alike_on_ranks: ClassVar[bool] = False  # so a large one is stored once for all on a node


class Line(msgspec.Struct, omit_defaults=True, gc=False):
    seq: int
    us: int
    kind: str
    data: Any
    step: int | None = None


# Sorted keys make equal data equal bytes, which is what the merge folds on.
_encoder = msgspec.json.Encoder(order="deterministic")
encode, encode_lines = _encoder.encode, _encoder.encode_lines

# msgspec's JSON has null for NaN and infinity. MessagePack keeps them, as a float64's tag
# and an exponent of all ones.
_find_non_finite = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]").search


def is_plain(payload: Payload) -> bool:
    """Tells whether `encode` keeps the payload as it is. It is quick, and never wrongly true."""
    try:
        return not _find_non_finite(msgspec.msgpack.encode(payload))
    except UNENCODABLE as error:
        pass_on(error)
        return False


def size_limit(data: Any) -> int:
    return MAX_LINE_BYTES if isinstance(data, Payload) and data.essential else MAX_EVENT_BYTES


def encode_carefully(line: Line, redact: Callable[[str], str] = str) -> bytes:
    """Encodes whatever `line.data` holds, cutting it to the size limit."""
    data, limit = line.data, size_limit(line.data)
    line.kind = _text(line.kind if isinstance(data, Part) else redact(line.kind))[:200]
    room = limit
    while True:
        line.data = Flattener(room, redact).fields(data)
        encoded = encode(line)
        if len(encoded) <= limit:
            return encoded
        room //= 2  # escapes and wide characters took more bytes than were counted


def _text(text: str) -> str:
    return str.encode(text, errors="backslashreplace").decode()


class Flattener:
    """Turns any value into plain JSON data, within `room` characters."""

    def __init__(
        self,
        room: int = MAX_EVENT_BYTES,
        redact: Callable[[str], str] = str,
        is_inert: bool = False,
    ) -> None:
        """With `is_inert`, it runs none of the job's code, and gives objects by their type."""
        self._room = room - 1000
        self._redact, self._is_inert = redact, is_inert
        self._path: list[int] = []
        self._judges_names = True
        self._secrecy = Secrecy.NONE  # of the name that the current value stands under

    def fields(self, data: Any) -> dict[str, Any]:
        """Flattens an event's fields, the long ones last, so that a cut spares the short ones."""
        is_built_in = isinstance(data, Part)
        # There a key is a table or a feature, which may well be called "token". What such an event
        # holds of the job's own values has been flattened before.
        self._judges_names = not is_built_in
        if isinstance(data, msgspec.Struct):
            data = _struct_fields(data)
        order = sorted(data, key=lambda key: sys.getsizeof(data[key], 0))
        return self._mapping({key: data[key] for key in order}, keep=64, is_built_in=is_built_in)

    def value(self, value: Any) -> Any:
        self._room -= 8
        if value is None or value is True or value is False:
            return value
        if id(value) in self._path:
            return "<cycle>"
        if len(self._path) >= MAX_DEPTH:
            return "<cut: nested too deep>"
        self._path.append(id(value))
        try:
            return self._convert(value)
        except Exception as error:
            pass_on(error)
            return f"<{type(value).__name__}: reading it raised {type(error).__name__}>"
        finally:
            self._path.pop()

    def _convert(self, value: Any) -> Any:
        # Not isinstance: a lazy proxy's __class__ would force it.
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return self.value(value.value)
        if self._secrecy and self._is_secret(value, kind):
            return REDACTED
        if issubclass(kind, str):
            return self._string(value)
        if issubclass(kind, int):
            return int(value) if value.bit_length() < 1000 else self._string(hex(value))
        if issubclass(kind, float):
            if math.isfinite(value):
                return float(value)
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        if issubclass(kind, msgspec.Struct):
            return self._mapping(_struct_fields(value), is_built_in=issubclass(kind, Part))
        if self._is_inert and kind not in _CONTAINERS:
            return self._inert(value, kind)
        if issubclass(kind, Mapping):
            return self._mapping(value)
        if issubclass(kind, list | tuple):
            return self._sequence(value)
        if issubclass(kind, set | frozenset):
            return sorted(self._sequence(value), key=encode)
        return self._object(value, kind)

    def _is_secret(self, value: Any, kind: type) -> bool:
        if issubclass(kind, str):
            return is_secret(str.__str__(value), self._secrecy)
        if kind in (bytes, bytearray):
            return is_secret(value.decode("latin-1"), self._secrecy)
        return kind is int and self._secrecy is Secrecy.CERTAIN and value >= _LEAST_PIN

    def _inert(self, value: Any, kind: Any) -> Any:
        """A subclass may bring methods of its own, so those of its built-in base are used."""
        if issubclass(kind, dict):
            return self._mapping(dict(dict.items(value)))
        for base in (list, tuple):
            if issubclass(kind, base):
                return self._sequence(list(base.__iter__(value)))
        if issubclass(kind, os.PathLike) and not kind.__module__.startswith("pathlib"):
            return {"type": kind.__name__}
        return self._object(value, kind)

    def _object(self, value: Any, kind: Any) -> Any:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if issubclass(kind, getattr(torch, "Tensor", ())):
            return self._tensor(value)
        if issubclass(kind, getattr(numpy, "generic", ())):
            item = value.item()
            return self.value(repr(value) if type(item) is kind else item)
        if issubclass(kind, getattr(numpy, "ndarray", ())):
            return self._array(value, {"type": "ndarray"}, readable=True)
        if dataclasses.is_dataclass(kind):
            return self._mapping({f.name: getattr(value, f.name) for f in dataclasses.fields(kind)})
        if kind is types.SimpleNamespace or kind.__module__ == "argparse":
            return self._mapping(vars(value))
        if issubclass(kind, os.PathLike):
            return self.value(os.fspath(value))
        if issubclass(kind, datetime.date | datetime.time):
            return value.isoformat()
        # TorchRec's reprs read their tensors, which would sync a device or force a lazy output.
        is_unsafe = self._is_inert or kind.__module__.startswith("torchrec.")
        if is_unsafe or kind.__repr__ is _ADDRESS_ONLY:
            return {"type": kind.__name__}
        return {"type": kind.__name__, "repr": self._string(repr(value))}

    def _tensor(self, tensor: Any) -> Any:
        ordinary = type(tensor).__name__ in ("Tensor", "Parameter") and not tensor.is_sparse
        described = {"type": type(tensor).__name__, "device": str(tensor.device)}
        return self._array(tensor, described, readable=ordinary and tensor.is_cpu)

    def _array(self, array: Any, described: dict[str, Any], readable: bool) -> Any:
        if readable and array.ndim == 0:
            return self.value(array.item())
        described |= {"shape": list(array.shape), "dtype": str(array.dtype).removeprefix("torch.")}
        if readable and math.prod(array.shape) <= MAX_ARRAY_VALUES:
            described["values"] = self.value(array.tolist())
        return described

    def _string(self, text: str) -> str:
        text = self._redact(str.__str__(text))
        room = max(self._room, 200)
        if len(text) > room:
            text = f"{text[: room // 2]}<cut: {len(text) - room} characters>{text[-room // 2 :]}"
        self._room -= len(text)
        return _text(text)

    def _own_words(self, value: Any) -> Any:
        redact, self._redact = self._redact, str
        try:
            return self.value(value)
        finally:
            self._redact = redact

    def _sequence(self, values: Any) -> list[Any]:
        items = [self.value(v) for v in itertools.takewhile(lambda _: self._room > 0, values)]
        if len(items) < len(values):
            items.append(f"<cut: {len(values) - len(items)} items>")
        return items

    def _mapping(
        self, mapping: Mapping[Any, Any], keep: int = 0, is_built_in: bool = False
    ) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in mapping.items():
            if self._room <= 0 and len(result) >= keep:
                result["<cut>"] = f"{len(mapping) - len(result)} items"
                break
            if is_built_in:
                self._room -= len(key) + 8
                result[key] = self._own_words(value) if key in _OWN_WORDS else self.value(value)
                continue
            secrecy, self._secrecy = self._secrecy, Secrecy.NONE  # a key is no value
            flat = self.value(key)
            self._secrecy = secrecy
            name = flat if isinstance(flat, str) else encode(flat).decode()
            while name in result or (type(key) is not str and name in mapping):
                name += f" <{type(key).__name__}>"  # 1 and "1" are different keys
            result[name] = self._named(name, value)
        return result

    def _named(self, name: str, value: Any) -> Any:
        """A name's secrecy holds for all that lies below it, as in {"secrets": {"db": ...}}."""
        outer = self._secrecy
        if self._judges_names:
            self._secrecy = max(outer, secrecy_of(name))
        try:
            return self.value(value)
        finally:
            self._secrecy = outer


def _struct_fields(struct: msgspec.Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(struct)
    if isinstance(struct, Part):
        return {name: value for name, value in fields.items() if value is not None}
    return fields
