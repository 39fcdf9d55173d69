"""Records the warnings that Python's filters let through."""

import os
import sys
import types
import warnings
from typing import Any

from distlog.events.job import Log
from distlog.integrations.logs import inert, origins
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap
from distlog.recording.recorder import active
from distlog.settings import LEVELS

_module: Any = warnings  # its private parts have no types


def _attach(module: Any) -> None:
    origins.mark(module._showwarnmsg)
    wrap(module, "_showwarnmsg", before(_record))


def _record(msg: warnings.WarningMessage, *args: Any, **kwargs: Any) -> None:
    # catch_warnings(record=True) swaps the printer for a list's append.
    is_shown = isinstance(_module._showwarnmsg_impl, types.FunctionType)
    if is_shown and active().settings.level <= LEVELS["WARNING"]:
        active().observe(
            Log(
                level="WARNING",
                message=f"{msg.category.__name__}: {_text(msg.message)}",
                source="warnings",
                site=f"{os.path.basename(msg.filename)}:{msg.lineno}",
            )
        )


def _text(warning: Warning | str) -> str:
    if isinstance(warning, str) or inert.is_built_in(warning):
        return str(warning)
    return ", ".join(map(str, inert.stand_in(warning.args)))


def stop_collecting() -> None:
    """In a forked child, nobody reads the list in which pytest collects them."""
    _module._showwarnmsg_impl = lambda warning: sys.stderr.write(_module._formatwarnmsg(warning))


INTEGRATION = Integration("logs.warnings", {"warnings": _attach})
