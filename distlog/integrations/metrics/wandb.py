"""Records the numbers that a job gives to `wandb.log` or a run's `log`, in any mode of W&B's."""

from collections.abc import Iterator, Mapping
from typing import Any

from distlog.events.metrics import WANDB
from distlog.integrations.metrics import loggers
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, wrap_family

_logging = Nesting()  # a subclass calls its base


def _attach(module: Any) -> None:
    # `wandb.log` is the current run's method, and a disabled run is of a subclass.
    wrap_family(module.Run, "log", _wrapper)


def _wrapper(original: Any) -> Any:
    def log(*args: Any, **kwargs: Any) -> Any:
        with _logging as outermost:
            result = original(*args, **kwargs)
        if outermost:
            _record(*args, **kwargs)
        return result

    return log


@guarded
def _record(run: Any, data: Any, step: Any = None, *args: Any, **kwargs: Any) -> None:
    # Without a step W&B counts the calls, so the job's step is the better one.
    for name, value in _flattened(data):
        loggers.record(WANDB, str(run._settings.run_id), name, value, step)


def _flattened(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Joins nested names with a dot, as W&B does."""
    for key, value in list(data.items()):
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


INTEGRATION = Integration("metrics.wandb", {"wandb.sdk.wandb_run": _attach})
