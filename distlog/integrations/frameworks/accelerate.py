"""Counts the updates of a loop under Accelerate as its steps, and records what it logs."""

from typing import Any

from distlog.events.metrics import ACCELERATE
from distlog.integrations.frameworks import loops
from distlog.integrations.metrics.loss import losses
from distlog.recording.integration import Integration
from distlog.recording.patching import after, before, before_eager, subscribe, wrap
from distlog.recording.recorder import active
from distlog.recording.steps import BY_FRAMEWORK, BY_PIPELINE
from distlog.store.progress import BACKWARD, BETWEEN, OPTIMIZER, RUNNING

# Ids of optimizers. A step is over once all that are expected have made their update.
_expected: set[int] = set()
_updated: set[int] = set()


def _attach_accelerator(module: Any) -> None:
    wrap(module.Accelerator, "prepare_optimizer", after(_expect))
    wrap(module.Accelerator, "_do_sync", before(_before_batch))
    wrap(module.Accelerator, "backward", before_eager(_before_backward))
    wrap(module.Accelerator, "log", before(_record))
    active().on_fork.append(_expected.clear)


def _attach_optimizer(module: Any) -> None:
    subscribe(module.AcceleratedOptimizer, "step", before=_before_update, after=_after_update)


def _is_counting() -> bool:
    """Stands back under Trainer, which uses Accelerate too and knows the step's number."""
    return bool(_expected) and not loops.is_running() and active().steps.source != BY_PIPELINE


def _expect(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    _expected.add(id(optimizer))
    if _is_counting():
        active().steps.begins_at_forward = True


def _begin_if_due(phase: int) -> None:
    steps = active().steps
    if steps.begins_at_forward:
        steps.begin(BY_FRAMEWORK, phase)
    else:
        steps.beat()


def _before_batch(*args: Any, **kwargs: Any) -> None:
    if _is_counting():
        _begin_if_due(RUNNING)


def _before_backward(accelerator: Any, *args: Any, **kwargs: Any) -> None:
    if _is_counting():
        if not active().silenced:
            active().open()  # a job of one process is a job too
        losses.parts = accelerator.gradient_accumulation_steps
        _begin_if_due(BACKWARD)


def _before_update(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if _is_counting() and optimizer.gradient_state.sync_gradients and id(optimizer) in _updated:
        # Those that were expected in vain are not used, or not in every step.
        _expected.intersection_update(_updated)
        _updated.clear()
        active().steps.begin(BY_FRAMEWORK, OPTIMIZER)


def _after_update(result: object, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if _is_counting() and optimizer.gradient_state.sync_gradients:
        _expected.add(id(optimizer))
        _updated.add(id(optimizer))
        if _updated == _expected:
            _updated.clear()
            loops.enter(BETWEEN)
            active().steps.begins_at_forward = True


def _record(accelerator: Any, values: Any, *args: Any, **kwargs: Any) -> None:
    loops.record(ACCELERATE, values)


INTEGRATION = Integration(
    "frameworks.accelerate",
    {"accelerate.accelerator": _attach_accelerator, "accelerate.optimizer": _attach_optimizer},
)
