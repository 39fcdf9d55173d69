"""Records a GradScaler's scale and the steps that it skips, and keeps its factor off the loss."""

import functools
from typing import Any

from distlog.events.layers import ClippedWhileScaled
from distlog.events.metrics import SCALER, SKIPPED_STEPS
from distlog.integrations.metrics import values
from distlog.integrations.metrics.loss import Scaled, losses
from distlog.integrations.torch import accumulation, optimizers
from distlog.recording.integration import Integration
from distlog.recording.patching import after_eager, before_eager, wrap_family
from distlog.recording.recorder import active


class _Scaling:
    def __init__(self) -> None:
        self.states: dict[int, Any] | None = None  # the scaler's, by optimizer, until its update
        self.max_norm: float | None = None  # of a clip that came before any unscaling
        self.is_recorded = False


_scaling = _Scaling()


def _attach(module: Any) -> None:
    wrap_family(module.GradScaler, "scale", after_eager(_note_scale))
    wrap_family(module.GradScaler, "step", after_eager(_count_if_skipped))
    wrap_family(module.GradScaler, "update", before_eager(_record))
    active().on_fork.append(_scaling.__init__)  # type: ignore[misc]


def _note_scale(
    result: object, scaler: Any, outputs: Any = None, *args: Any, **kwargs: Any
) -> None:
    if scaler._enabled and hasattr(outputs, "detach"):
        losses.scaled = Scaled(scaler._scale, outputs.detach(), id(result))
        _scaling.states = scaler._per_optimizer_states


def note_clip(max_norm: object) -> None:
    if _scaling.states is None or _scaling.is_recorded or not isinstance(max_norm, int | float):
        return
    if all(state["stage"].name == "READY" for state in _scaling.states.values()):
        _scaling.max_norm = float(max_norm)


def _count_if_skipped(
    result: object, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    """An update that the scaler skips is still a step. One that it made has been counted."""
    if scaler._enabled:
        active().updates.after_update(optimizers.known_of(optimizer).first_weight)
        accumulation.note_scaled_update()
        if _scaling.max_norm is not None:
            record = functools.partial(_record_clip, _scaling.max_norm, active().steps.number)
            _scaling.max_norm, _scaling.is_recorded = None, True
            values.read(scaler._scale, record)


def _record_clip(max_norm: float, step: int | None, scale: float) -> None:
    active().observe(ClippedWhileScaled(max_norm=max_norm, scale=scale), step)


def _record(scaler: Any, *args: Any, **kwargs: Any) -> None:
    """Before the update, which changes the scale and forgets what overflowed."""
    losses.scaled = _scaling.states = _scaling.max_norm = None
    if not scaler._enabled or scaler._scale is None:
        return
    metrics, step = active().metrics, active().steps.number or 0
    scales = metrics.series("grad_scale", SCALER)
    values.read(scaler._scale, functools.partial(metrics.add_if_changed, scales, step))
    skipped = metrics.series(SKIPPED_STEPS, SCALER)

    def count(overflows: float) -> None:
        so_far = (skipped and skipped.last) or 0
        metrics.add_if_changed(skipped, step, so_far + (overflows != 0))

    states = scaler._per_optimizer_states.values()
    flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
    if flags := [flag for flag in flags if flag.device == flags[0].device]:
        values.read(functools.reduce(lambda a, b: a + b, flags), count)


INTEGRATION = Integration("metrics.scaler", {"torch.amp.grad_scaler": _attach})
