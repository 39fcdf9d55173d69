"""A flight recorder for torchrun jobs that understands TorchRec."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distlog import testing
    from distlog.analysis.run import Run, load
    from distlog.integrations.metrics.values import metric
    from distlog.integrations.torch.watching import watch
    from distlog.recording.calls import event, span, step
    from distlog.recording.logger import logger
    from distlog.runtime.activation import init
    from distlog.runtime.gather import gather
    from distlog.store.layout import RunError

__all__ = [
    "Run",
    "RunError",
    "event",
    "gather",
    "init",
    "load",
    "logger",
    "metric",
    "span",
    "step",
    "testing",
    "watch",
]

_HOMES = {
    "Run": "analysis.run",
    "RunError": "store.layout",
    "event": "recording.calls",
    "gather": "runtime.gather",
    "init": "runtime.activation",
    "load": "analysis.run",
    "logger": "recording.logger",
    "metric": "integrations.metrics.values",
    "span": "recording.calls",
    "step": "recording.calls",
    "watch": "integrations.torch.watching",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("distlog.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'distlog' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"distlog.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
