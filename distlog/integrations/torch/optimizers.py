"""Marks a step's optimizer phase, and counts optimizer steps where there is no root model.

It also knows which weights each optimizer holds, and tells other integrations of its steps.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from distlog.integrations.torch import module_calls
from distlog.recording.guard import survive
from distlog.recording.integration import Integration
from distlog.recording.patching import after, wrap
from distlog.recording.recorder import active
from distlog.recording.steps import BY_MODEL, BY_OPTIMIZER
from distlog.recording.torch_versions import never_compile
from distlog.store.progress import BETWEEN, OPTIMIZER

_INNER = ("_optims", "_optimizer", "optimizer", "optim")  # where a wrapper keeps the real one


class Known:
    """What is kept about an optimizer that has made a step."""

    def __init__(self, optimizer: Any) -> None:
        self.is_wrapper = any(name in vars(optimizer) for name in _INNER)
        self.first_weight = 0 if self.is_wrapper else id(next(weights_of(optimizer), None))
        self.steps = 0
        self.models: set[int] = set()  # the numbers of those whose weights it holds
        self.rates: list[Any] = []
        self.has_plain_rates = False


class _Updates:
    def __init__(self) -> None:
        self.count = 0  # of the steps of optimizers that are no wrappers
        self.last_weight = 0  # the id of the first weight of the last of those
        self.counted = 0  # the id of the one optimizer whose steps are the job's steps


before_step: list[Callable[[Any, Known], None]] = []  # of the optimizers that are no wrappers
updates = _Updates()
_all: "weakref.WeakSet[Any]" = weakref.WeakSet()
_known: dict[int, Known] = {}


def _attach(module: Any) -> None:
    torch = sys.modules["torch"]  # half imported, so `torch.compiler` is not there yet

    def hook_for(action: Callable[[Any], None]) -> Callable[..., None]:
        def hook(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling():
                return
            try:
                if not module_calls.in_backward():
                    action(optimizer)
            except Exception as error:
                survive(error, "counting optimizer steps")

        return never_compile(hook)

    module.register_optimizer_step_pre_hook(hook_for(_before_step))
    module.register_optimizer_step_post_hook(hook_for(_after_step))
    wrap(module.Optimizer, "add_param_group", after(_remember))


def _remember(result: object, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    _all.add(optimizer)


def weights_of(optimizer: Any) -> Iterator[Any]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def all_optimizers() -> list[Any]:
    return list(_all)


def all_weights() -> Iterator[Any]:
    """Returns the weights that are in some optimizer, whether or not it has made a step."""
    return (weight for optimizer in list(_all) for weight in weights_of(optimizer))


def _before_step(optimizer: Any) -> None:
    recorder = active()
    steps = recorder.steps
    if steps.pipeline is None:
        if steps.source <= BY_OPTIMIZER and updates.counted in (0, id(optimizer)):
            updates.counted = id(optimizer)
            steps.begin(BY_OPTIMIZER, OPTIMIZER)
        else:
            steps.enter(OPTIMIZER)
        recorder.timeline.compute(True)
    if not (known := _known.get(id(optimizer))):
        known = _known[id(optimizer)] = Known(optimizer)
        weakref.finalize(optimizer, _known.pop, id(optimizer), None).atexit = False
    if not known.is_wrapper:
        updates.count, updates.last_weight = updates.count + 1, known.first_weight
        for observe in before_step:
            observe(optimizer, known)
        known.steps += 1


def _after_step(optimizer: Any) -> None:
    recorder = active()
    steps = recorder.steps
    # A pipeline says for itself where a step ends, and so does the user.
    if steps.pipeline is None:
        recorder.timeline.compute(False)
        if steps.source <= BY_MODEL:
            steps.enter(BETWEEN)


def choose_again() -> None:
    """A new root model comes with a new optimizer."""
    updates.counted = 0


INTEGRATION = Integration("torch.optimizers", {"torch.optim.optimizer": _attach})
