"""Records the sampled updates of a model that has gone from training mode to `eval()` mode."""

import sys
import weakref
from typing import Any

from distlog.events.modes import EvalMode
from distlog.integrations.torch import holdings, optimizers, root_model
from distlog.integrations.torch.tensors import leaves
from distlog.recording.integration import Integration
from distlog.recording.recorder import active
from distlog.recording.schedule import is_compared

_MAX_EVENTS = 16
# By optimizer, and then by the id of each model that it has seen in training mode. A stage with an
# optimizer of its own, such as test-time adaptation, may choose another mode.
_events: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()


def _attach(module: Any) -> None:
    optimizers.before_compared_step.append(_before_update)
    active().on_fork.append(_events.clear)


def _before_update(optimizer: Any, known: optimizers.Known) -> None:
    if not is_compared(known.steps):
        return
    events = _events.setdefault(optimizer, {})
    for model in root_model.models():
        # A script may evaluate between a backward pass and its update.
        if model.training or root_model.began_this_step(model):
            events.setdefault(id(model), 0)
        elif events.get(id(model), _MAX_EVENTS) < _MAX_EVENTS and _is_updated(model, optimizer):
            events[id(model)] += 1
            # A script that turns some layers back on has chosen its modes.
            is_chosen = any(module.training for module in model.modules())
            if not is_chosen and (layers := _layers_with_modes(model)):
                name = type(holdings.uncompiled(model)).__name__
                active().observe(EvalMode(model=name, layers=layers))


def _is_updated(model: Any, optimizer: Any) -> bool:
    held = set(map(id, optimizers.weights_of(optimizer)))
    with leaves.unseen():
        return any(
            id(weight) in held and weight.is_leaf and weight.grad is not None
            for weight in model.parameters()
        )


def _layers_with_modes(model: Any) -> list[str]:
    modules = sys.modules["torch"].nn.modules
    return sorted(
        {
            type(layer).__name__
            for layer in model.modules()
            if (isinstance(layer, modules.dropout._DropoutNd) and layer.p > 0)
            or (isinstance(layer, modules.batchnorm._NormBase) and layer.track_running_stats)
        }
    )


INTEGRATION = Integration("torch.modes", {"torch.optim.optimizer": _attach})
