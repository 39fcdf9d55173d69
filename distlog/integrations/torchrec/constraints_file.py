"""Reads the file that DISTLOG_CONSTRAINTS names."""

import hashlib
import json
from typing import Any

import msgspec

from distlog.events.advice import ConstraintsFile, TableAdvice
from distlog.interruptions import pass_on

_MAX_BYTES = 16 << 20


class ConstraintsError(ValueError):
    """This stops the job, since a rank that planned without the file would get another plan."""


def read(path: str) -> tuple[ConstraintsFile, str]:
    """Returns the file's constraints, and a digest of them."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError("it is larger than 16 MiB")
        file = _checked(json.loads(content, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        pass_on(error)
        raise refusal(path, f"it is not JSON, as `distlog replan --save` writes: {error}") from None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        pass_on(error)
        raise refusal(path, getattr(error, "strerror", None) or str(error)) from None
    return file, hashlib.sha256(msgspec.json.encode(file, order="sorted")).hexdigest()[:12]


def refusal(path: str, reason: str) -> ConstraintsError:
    return ConstraintsError(f"DISTLOG_CONSTRAINTS={path} cannot be used: {reason}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} appears twice")
        found[key] = value
    return found


def _checked(data: Any) -> ConstraintsFile:
    tables = data.get("tables") if isinstance(data, dict) else None
    if isinstance(tables, dict):
        # Each table is checked alone, since msgspec's error would not say which it is about.
        for name, fields in tables.items():
            try:
                msgspec.convert(fields, TableAdvice)
            except msgspec.ValidationError as error:
                pass_on(error)
                raise ValueError(f"in the table {name!r}: {error}") from None
    return msgspec.convert(data, ConstraintsFile)
