"""Counts the updates of DeepSpeed's engine, and keeps its scaler's factor off the loss."""

from typing import Any

from distlog.integrations.metrics.loss import losses
from distlog.integrations.torch import optimizers, resuming
from distlog.recording.integration import Integration
from distlog.recording.patching import after_eager, wrap
from distlog.recording.recorder import active


def _attach_engine(module: Any) -> None:
    wrap(module.DeepSpeedEngine, "_take_model_step", after_eager(_count_update))
    wrap(module.DeepSpeedEngine, "load_checkpoint", after_eager(_resume))


def _attach_scaler(module: Any) -> None:
    if hasattr(module.LossScalerBase, "scale_loss"):  # older versions lack it
        wrap(module.LossScalerBase, "scale_loss", after_eager(_note_scale))


def _count_update(result: object, engine: Any, *args: Any, **kwargs: Any) -> None:
    """The engine skips an update whose gradients overflow, and that is still a step."""
    if (optimizer := engine.basic_optimizer) is not None:
        active().updates.after_update(optimizers.known_of(optimizer).first_weight)


def _resume(result: object, engine: Any, *args: Any, **kwargs: Any) -> None:
    resuming.go_on_from(engine.global_steps)


def _note_scale(result: object, scaler: Any, *args: Any, **kwargs: Any) -> None:
    losses.engine_scale = float(scaler.loss_scale)


INTEGRATION = Integration(
    "frameworks.deepspeed",
    {
        "deepspeed.runtime.engine": _attach_engine,
        "deepspeed.runtime.fp16.loss_scaler": _attach_scaler,
    },
)
