"""Records the warnings that Python's filters let through."""

import os
import sys
import types
import warnings
from typing import Any

from distlog.events.job import Log
from distlog.integrations.logs import inert, origins, pending
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import wrap
from distlog.recording.recorder import active
from distlog.settings import LEVELS

_module: Any = warnings  # its private parts have no types


def _attach(module: Any) -> None:
    origins.mark(module._showwarnmsg)
    wrap(module, "_showwarnmsg", _wrap_show)


def _wrap_show(original: Any) -> Any:
    def show(*args: Any, **kwargs: Any) -> Any:
        line = _begin(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            if line:
                line.end()

    return show


class _WarningLine(pending.PendingLine):
    def __init__(self, warning: warnings.WarningMessage) -> None:
        super().__init__(
            LEVELS["WARNING"], f"{warning.category.__name__}: {_text(warning.message)}"
        )
        self._site = f"{os.path.basename(warning.filename)}:{warning.lineno}"

    def describe(self) -> Log:
        return Log(level="WARNING", message=self.original or "", source="warnings", site=self._site)


@guarded
def _begin(msg: warnings.WarningMessage, *args: Any, **kwargs: Any) -> _WarningLine | None:
    # catch_warnings(record=True) swaps the printer for a list's append.
    is_shown = isinstance(_module._showwarnmsg_impl, types.FunctionType)
    if not is_shown or active().settings.level > LEVELS["WARNING"]:
        return None
    line = _WarningLine(msg)
    if _module.showwarning is _module._showwarning_orig:
        line.store()
        return None
    line.begin()  # as under logging.captureWarnings, where a handler may mask it
    return line


def _text(warning: Warning | str) -> str:
    if isinstance(warning, str) or inert.is_built_in(warning):
        return str(warning)
    return ", ".join(map(str, inert.stand_in(warning.args)))


def stop_collecting() -> None:
    """Prints warnings again in a forked child, where nobody reads pytest's list of them."""
    _module._showwarnmsg_impl = lambda warning: sys.stderr.write(_module._formatwarnmsg(warning))


INTEGRATION = Integration("logs.warnings", {"warnings": _attach})
