"""Records what a Ray Train worker reports. Its loop is the script's, and is counted as any."""

from typing import Any

from distlog.events.metrics import RAY
from distlog.integrations.frameworks import loops
from distlog.recording.integration import Integration
from distlog.recording.patching import before, wrap

CONTEXT = "ray.train.v2._internal.execution.context"


def _attach(module: Any) -> None:
    wrap(module.TrainContext, "report", before(_record))


def _record(context: Any, metrics: Any, *args: Any, **kwargs: Any) -> None:
    loops.record(RAY, metrics or {})


INTEGRATION = Integration("frameworks.ray", {CONTEXT: _attach})
