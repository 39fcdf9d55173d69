"""Records the learning rates of FBGEMM's fused optimizers when they change."""

import collections
import weakref
from typing import Any

from distlog.events.learning import FusedRate
from distlog.events.metrics import FUSED_RATE
from distlog.integrations.metrics import values
from distlog.integrations.torchrec import allocation
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.metrics import LiveSeries
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active

# These are by kernel.
_series: weakref.WeakKeyDictionary[Any, LiveSeries | None] = weakref.WeakKeyDictionary()


def _attach(module: Any) -> None:
    wrap(module.SplitTableBatchedEmbeddingBagsCodegen, "set_learning_rate", after(_see))
    active().on_fork.append(_series.clear)  # their numbers are those of the parent's record


@guarded
def follow(sharded: Any, path: str) -> None:
    """The kernels of a module that start with one rate share a series."""
    if INTEGRATION.is_disabled:
        return
    by_rate = collections.defaultdict(list)
    for tables, kernel, rate in allocation.fused_kernels(sharded):
        by_rate[rate].append((tables, kernel))
    metrics = active().metrics
    for number, (rate, kernels) in enumerate(sorted(by_rate.items())):
        name = values.numbered(f"fused_lr/{path}".rstrip("/"), number)
        names = sorted({table.name for tables, _ in kernels for table in tables})
        active().emit(FusedRate(series=name, tables=names))
        _series.update({kernel: metrics.series(name, FUSED_RATE) for _, kernel in kernels})
        metrics.add_if_changed(metrics.series(name, FUSED_RATE), active().steps.number or 0, rate)


def _see(result: object, kernel: Any, lr: Any = None, *args: Any, **kwargs: Any) -> None:
    """A kernel updates in the backward pass, so the rate holds from the next step."""
    if (series := _series.get(kernel)) and isinstance(lr, float | int):
        number, rate = active().steps.number, allocation.as_float32(lr)
        active().metrics.add_if_changed(series, 0 if number is None else number + 1, rate)


INTEGRATION = Integration(
    "metrics.fused_rates", {"fbgemm_gpu.split_table_batched_embeddings_ops_training": _attach}
)
