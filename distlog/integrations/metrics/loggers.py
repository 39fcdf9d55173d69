"""Records the values that a job gives to a logger, unless the logger only passes them on."""

import functools
import os
from typing import Any

from distlog.events.metrics import (
    FRAMEWORKS,
    REC_METRICS,
    TENSORBOARD,
    TORCHMETRICS,
    TRAINER,
    USER,
    WANDB,
)
from distlog.integrations.metrics import values
from distlog.integrations.torch import readback
from distlog.recording.recorder import active
from distlog.store.ring import MAX_SERIES

EVALUATION = "eval/"  # stands before the name of what torchmetrics computed from an evaluation
_SOURCES = (USER, REC_METRICS, TORCHMETRICS, TENSORBOARD, WANDB)
_STEP_AXES = ("train/global_step", "trainer/global_step")  # Trainer and Lightning add these
# The writer that first used a name, by source and name.
_first_writers: dict[tuple[str, str], str] = {}


def record(source: str, writer: str, name: str, value: Any, step: Any) -> None:
    """Records a value that goes to `writer`, which is a folder or another path-like name."""
    readback.drain()  # a framework's value on a GPU has no series until it has arrived
    if not _is_from_framework(name):
        at = (active().steps.number or 0) if step is None else step
        values.read(value, functools.partial(_record_number, source, writer, name, at))


def _is_from_framework(name: str) -> bool:
    metrics = active().metrics
    if name in _STEP_AXES or metrics.source_of(name, FRAMEWORKS):
        return True
    # Trainer gives its loggers `loss` as `train/loss`, and `eval_loss` as `eval/loss`.
    section, _, rest = name.partition("/")
    in_trainer = rest if section == "train" else f"{section}_{rest}"
    return bool(metrics.source_of(in_trainer, (TRAINER,)))


def _record_number(source: str, writer: str, name: str, step: Any, number: float) -> None:
    first = _first_writers.get((source, name), writer)
    series_name = name if first == writer else f"{_label(writer, first)}/{name}"
    if not active().metrics.source_of(series_name, (source,)):
        if _is_passed_on(source, name, number):
            return
        if len(_first_writers) < MAX_SERIES:
            _first_writers[source, name] = first
    values.record(series_name, source, number, step)


def _is_passed_on(source: str, name: str, number: float) -> bool:
    """Says whether another source has just recorded this value under this name."""
    metrics = active().metrics
    candidates = [(name, other) for other in _SOURCES if other != source]
    for known_name, other in [*candidates, (EVALUATION + name, TORCHMETRICS)]:
        if metrics.source_of(known_name, (other,)):
            series = metrics.series(known_name, other)
            if series and repr(series.last) == repr(number):  # as text, NaN equals NaN
                return True
    return False


@functools.lru_cache(256)
def _label(writer: str, first: str) -> str:
    """Returns what tells a writer from the first: `eval` for `logs/eval` beside `logs/train`."""
    path, other = os.path.abspath(writer), os.path.abspath(first)
    shared = os.path.commonpath([path, other])
    return os.path.basename(path) if shared == path else os.path.relpath(path, shared)
