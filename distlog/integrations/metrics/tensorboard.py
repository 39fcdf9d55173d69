"""Records the scalars that a job gives to TensorBoard's SummaryWriter."""

from typing import Any

from distlog.events.metrics import FRAMEWORKS, TENSORBOARD
from distlog.integrations.metrics import values
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active


def _attach(module: Any) -> None:
    wrap(module.SummaryWriter, "add_scalar", after(_one))
    wrap(module.SummaryWriter, "add_scalars", after(_several))


def _one(
    result: object,
    writer: Any,
    tag: Any,
    scalar_value: Any,
    global_step: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    if not active().metrics.source_of(str(tag), FRAMEWORKS):  # a logger only passes it on
        values.record(str(tag), TENSORBOARD, scalar_value, global_step)


def _several(
    result: object,
    writer: Any,
    main_tag: Any,
    tag_scalar_dict: Any,
    global_step: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    for tag, value in tag_scalar_dict.items():
        values.record(f"{main_tag}/{tag}", TENSORBOARD, value, global_step)


INTEGRATION = Integration(
    "metrics.tensorboard", {"torch.utils.tensorboard.writer": _attach, "tensorboardX": _attach}
)
