"""Writes the events that a job may send in a hot loop: its own, and the lines of its log."""

import functools
from collections.abc import Callable
from typing import Any

from distlog.events import secret_shapes, secrets
from distlog.events.codec import SCALARS, encode
from distlog.events.job import Log
from distlog.recording.hot import compiled
from distlog.store import spool as spools
from distlog.store.spool import Spool

_ALWAYS_PLAIN = SCALARS - {float}
# In the order in which the C reads them.
_TOOLS = (spools, secrets, secret_shapes.clean_outlines, encode)


def new_writer() -> Callable[[Spool, str, dict[str, Any] | Log, int | None], None]:
    if compiled.extension:
        return functools.partial(compiled.extension.write_line, _TOOLS)
    return write_line


def write_line(spool: Spool, kind: str, data: dict[str, Any] | Log, step: int | None) -> None:
    """Its twin in C writes a plain line with no secret itself, and hands others to the spool."""
    plain = True
    if type(data) is dict:
        for value in data.values():
            if type(value) not in _ALWAYS_PLAIN and (type(value) is not float or value - value):
                plain = False  # `value - value` is NaN unless it is finite
    spool.write(kind, data, step, plain)
