"""Records the scalars that a job gives to TensorBoard's SummaryWriter."""

import os
from typing import Any

from distlog.events.metrics import TENSORBOARD
from distlog.integrations.metrics import loggers
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap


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
    _record(writer, str(tag), scalar_value, global_step)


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
        _record(writer, f"{main_tag}/{tag}", value, global_step)


def _record(writer: Any, name: str, value: Any, step: Any) -> None:
    # TensorBoard, too, takes all writers of one folder for one. A subclass that only writes on
    # rank 0 may have no folder on the others.
    folder = vars(writer).get("log_dir") or vars(writer).get("logdir") or "."
    loggers.record(TENSORBOARD, os.path.normpath(folder), name, value, step)


INTEGRATION = Integration(
    "metrics.tensorboard", {"torch.utils.tensorboard.writer": _attach, "tensorboardX": _attach}
)
