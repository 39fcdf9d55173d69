"""Records what TorchRec's RecMetricModule computes."""

from typing import Any

from distlog.events.metrics import REC_METRICS
from distlog.integrations.metrics import values
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, wrap_family
from distlog.recording.recorder import active

_computing = Nesting()  # a subclass calls its base


def _attach(module: Any) -> None:
    for name in ("compute", "async_compute"):
        wrap_family(module.RecMetricModule, name, _wrapper)


def _wrapper(original: Any) -> Any:
    def compute(*args: Any, **kwargs: Any) -> Any:
        with _computing as outermost:
            result = original(*args, **kwargs)
        if outermost:
            _see(result)
        return result

    return compute


@guarded
def _see(result: Any) -> None:
    step = active().steps.number or 0

    @guarded
    def record(computed: dict[str, Any]) -> None:
        for name, value in list(computed.items()):
            values.record(str(name), REC_METRICS, value, step)

    if isinstance(result, dict):
        record(result)
    elif hasattr(type(result), "subscribe"):  # reading it would wait for its thread
        result.subscribe(record, lambda error: None)


INTEGRATION = Integration("metrics.rec_metrics", {"torchrec.metrics.metric_module": _attach})
