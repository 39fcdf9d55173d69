"""Rebuilds recorded ParameterConstraints, and writes them as source that can be pasted."""

import dataclasses
import enum
import typing
from typing import Any

from torchrec.distributed.planner import ParameterConstraints

from distlog.integrations.torchrec.describe import changed_fields


def build(recorded: dict[str, dict[str, Any]], replaced: list[str]) -> dict[str, Any]:
    return {
        name: _dataclass(ParameterConstraints, fields, f"{name}'s", replaced)
        for name, fields in recorded.items()
    }


def _dataclass(cls: Any, fields: dict[str, Any], owner: str, replaced: list[str]) -> Any:
    hints, arguments = typing.get_type_hints(cls), {}
    for name, value in fields.items():
        kinds = typing.get_args(hints.get(name)) or [hints.get(name)]
        inner = next((kind for kind in kinds if isinstance(kind, type)), None)
        if name == "class":
            continue
        if isinstance(value, dict) and dataclasses.is_dataclass(inner):
            arguments[name] = _dataclass(inner, value, owner, replaced)
        elif name not in hints or (isinstance(value, dict) and "class" in value):
            replaced.append(f"{owner} constraint {name} with its default")
        elif inner and issubclass(inner, enum.Enum) and value is not None:
            arguments[name] = member(inner, value)
        else:
            arguments[name] = value
    return cls(**arguments)


def member(kind: type[enum.Enum], recorded: Any) -> enum.Enum:
    """An enum is recorded by its value where that is text, else by its name."""
    return kind[recorded] if recorded in kind.__members__ else kind(recorded)


def source(constraints: dict[str, Any]) -> str:
    imports = {"from torchrec.distributed.planner import ParameterConstraints"}

    def written(value: Any) -> str:
        kind = type(value)
        if not isinstance(value, enum.Enum) and not dataclasses.is_dataclass(value):
            return repr(value)
        if kind is not ParameterConstraints:
            imports.add(f"from {kind.__module__} import {kind.__name__}")
        if isinstance(value, enum.Enum):
            return f"{kind.__name__}.{value.name}"
        given = (f"{name}={written(getattr(value, name))}" for name in changed_fields(value))
        return f"{kind.__name__}({', '.join(given)})"

    entries = [
        f"    {name!r}: {written(value)},"
        for name, value in constraints.items()
        if changed_fields(value)
    ]
    return "\n".join([*sorted(imports), "", "constraints = {", *entries, "}"])
