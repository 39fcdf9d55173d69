"""Records what a loop under Accelerate logs. The loop is the script's, and is counted as any."""

from typing import Any

from distlog.events.metrics import ACCELERATE
from distlog.integrations.frameworks import loops
from distlog.recording.integration import Integration
from distlog.recording.patching import before, before_eager, wrap


def _attach(module: Any) -> None:
    wrap(module.Accelerator, "backward", before_eager(_start))
    wrap(module.Accelerator, "log", before(_record))


def _start(*args: Any, **kwargs: Any) -> None:
    loops.start()


def _record(accelerator: Any, values: Any, *args: Any, **kwargs: Any) -> None:
    loops.record(ACCELERATE, values)


INTEGRATION = Integration("frameworks.accelerate", {"accelerate.accelerator": _attach})
