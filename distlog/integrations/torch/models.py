"""Finds the model where no wrapper shows it: it is whatever holds the weights that are trained."""

import sys
import weakref
from typing import Any

from distlog.integrations.torch import holdings, layout, optimizers, root_model
from distlog.recording.integration import Integration
from distlog.recording.patching import subscribe, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import shape_inference

_MOST_SEARCHES = 16  # a job may make an optimizer in every step
_MOST_PARTS = 4  # of one optimizer; more than so many loose layers are no models
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id
_searches = 0


def _attach(torch: Any) -> None:
    # A weight does not know its module. Dynamo patches these two as well, and traces neither.
    subscribe(torch.nn.Module, "__init__", before=_note_module)
    subscribe(torch.nn.Module, "__setstate__", before=_note_module)
    root_model.on_adopt.append(layout.follow)
    optimizers.before_step.insert(0, _before_update)  # the others need the model
    active().on_fork.append(_allow_searches)


def _allow_searches() -> None:
    global _searches
    _searches = 0


def _attach_pipelines(module: Any) -> None:
    subscribe(module._PipelineStageBase, "__init__", after=_adopt_stage)
    if name := shape_inference(module.PipelineStage):
        wrap(module.PipelineStage, name, _marking_inference)


def _marking_inference(original: Any) -> Any:
    def infer(*args: Any, **kwargs: Any) -> Any:
        with root_model.inferring_shapes:
            return original(*args, **kwargs)

    return infer


def _note_module(module: Any, *args: Any, **kwargs: Any) -> None:
    _modules[id(module)] = module


def _adopt_stage(result: object, stage: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(stage.submod, sys.modules["torch"].nn.Module):
        layout.note_stage(stage)
        root_model.adopt(stage.submod, stage.submod, "PipelineStage")
        layout.survey()  # a stage that DDP wraps has been adopted before


def _before_update(optimizer: Any, known: optimizers.Known) -> bool:
    global _searches
    if known.steps or _searches >= _MOST_SEARCHES:
        return True
    _searches += 1
    for holder in _outermost_holders(set(map(id, optimizers.weights_of(optimizer)))):
        is_compiled = holdings.is_a(holder, "OptimizedModule")
        root_model.adopt(holder, holder, "torch.compile" if is_compiled else "")
    layout.survey()
    return True


def _alive_modules() -> list[Any]:
    alive = (held() for held in _modules.valuerefs())
    return [module for module in alive if module is not None and "_modules" in vars(module)]


def untrained_copies() -> list[Any]:
    """Returns the modules that are built like a model, and whose weights no optimizer holds."""
    roots = list(map(holdings.uncompiled, root_model.models()))
    # By name, since `fully_shard` makes a class for each module.
    built = {(type(model).__name__, _sizes(model)) for model in roots}
    names, held = {name for name, _ in built}, set(map(id, optimizers.all_weights()))
    held.update(id(weight) for model in roots for weight in model.parameters())
    return [
        module
        for module in _alive_modules()
        if type(module).__name__ in names
        and (type(module).__name__, _sizes(module)) in built
        and held.isdisjoint(map(id, module.parameters()))
    ]


def _sizes(module: Any) -> tuple[int, ...]:
    return tuple(weight.numel() for weight in module.parameters())


def _outermost_holders(weights: set[int]) -> list[Any]:
    """Returns the modules around these weights that the script calls, and that are no roots yet."""
    modules = _alive_modules()
    inner = {id(child) for module in modules for child in module._modules.values()}
    outermost = [module for module in modules if id(module) not in inner]
    found = {id(part): part for module in outermost for part in _called_parts(module, weights)}
    return list(found.values()) if len(found) <= _MOST_PARTS else []


def _called_parts(module: Any, weights: set[int]) -> list[Any]:
    torch = sys.modules["torch"]
    if module in layout.built.models:
        return []
    held = weights.intersection(map(id, torch.nn.Module.parameters(module)))
    if holdings.is_a(module, "OptimizedModule"):  # a root inside it runs no Python
        inner = layout.built.models.get(module._orig_mod)
        is_around_wrapper = inner and inner() is not module._orig_mod  # whose calls are still seen
        return [module] if held and not is_around_wrapper else []
    for model in list(layout.built.data):
        if not isinstance(model, torch.nn.ParameterList):  # as `replicate` gives to DDP
            held.difference_update(id(weight) for _, weight in holdings.named_weights(model))
    if held and isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return [part for child in module.children() for part in _called_parts(child, weights)]
    return [module] if held and not isinstance(module, torch.nn.ParameterList) else []


INTEGRATION = Integration(
    "torch.models", {"torch": _attach, "torch.distributed.pipelining.stage": _attach_pipelines}
)
