"""Passes a framework's steps to the step counter, and its logged values to the metrics."""

from collections.abc import Mapping
from typing import Any

from distlog.events.metrics import FRAMEWORKS
from distlog.integrations.metrics import values
from distlog.recording.recorder import active
from distlog.recording.steps import BY_FRAMEWORK, BY_MODEL
from distlog.store.progress import BETWEEN, RUNNING


def start() -> None:
    recorder = active()
    if not recorder.silenced:
        recorder.open()  # a job of one process is a job too


def finish() -> None:
    """A loop of the script's own may follow, and is counted on from here."""
    steps = active().steps
    if steps.source == BY_FRAMEWORK:
        steps.source, steps.is_over = BY_MODEL, True


def work_on(number: int, phase: int = RUNNING) -> None:
    """Begins the step, unless an earlier batch of it has done so."""
    steps = active().steps
    if steps.source == BY_FRAMEWORK and steps.number == number and steps.phase != BETWEEN:
        steps.enter(phase)
        steps.beat()
    else:
        steps.begin(BY_FRAMEWORK, phase, number)


def enter(phase: int) -> None:
    steps = active().steps
    if steps.source == BY_FRAMEWORK:
        steps.enter(phase)


def record(source: str, logged: Mapping[Any, Any]) -> None:
    """One framework may pass its values on to another, as Lightning does to Ray."""
    metrics = active().metrics
    for name, value in list(logged.items()):
        if metrics.source_of(str(name), FRAMEWORKS) in (None, source):
            values.record(str(name), source, value)
