"""Marks a step's optimizer phase, and counts optimizer steps where there is no root model."""

import sys
from collections.abc import Callable
from typing import Any

from distlog.integrations.torch import module_calls
from distlog.recording.guard import survive
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.recording.steps import BY_MODEL, BY_OPTIMIZER
from distlog.recording.torch_versions import never_compile
from distlog.store.progress import BETWEEN, OPTIMIZER

_counted = 0  # the id of the one optimizer whose steps are counted


def _attach(module: Any) -> None:
    torch = sys.modules["torch"]  # half imported, so `torch.compiler` is not there yet

    def hook_for(action: Callable[[Any], None]) -> Callable[..., None]:
        def hook(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling() or active().steps.pipeline is not None:
                return
            try:
                if not module_calls.in_backward():
                    action(optimizer)
            except Exception as error:
                survive(error, "counting optimizer steps")

        return never_compile(hook)

    module.register_optimizer_step_pre_hook(hook_for(_before_step))
    module.register_optimizer_step_post_hook(hook_for(_after_step))


def _before_step(optimizer: Any) -> None:
    global _counted
    steps = active().steps
    if steps.source <= BY_OPTIMIZER and _counted in (0, id(optimizer)):
        _counted = id(optimizer)
        steps.begin(BY_OPTIMIZER, OPTIMIZER)
    else:
        steps.enter(OPTIMIZER)


def _after_step(optimizer: Any) -> None:
    steps = active().steps
    # A pipeline or the user says for itself where a step ends.
    if steps.source <= BY_MODEL:
        steps.enter(BETWEEN)


def choose_again() -> None:
    """A new root model comes with a new optimizer."""
    global _counted
    _counted = 0


INTEGRATION = Integration("torch.optimizers", {"torch.optim.optimizer": _attach})
