"""Observes the root model's calls, and tells the count of the steps of its training calls."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from distlog.events.job import Model
from distlog.integrations.torch import (
    batches,
    finiteness,
    holdings,
    module_calls,
    optimizers,
    readback,
    watching,
    weights,
)
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded
from distlog.recording.integration import Integration
from distlog.recording.patching import Nesting, arguments_of, wrap
from distlog.recording.recorder import active
from distlog.recording.steps import StepCounter
from distlog.store.progress import BACKWARD, FORWARD

Finish = Callable[[Any], None]  # is given a call's output

# DistributedModelParallel builds DDP wrappers of its own, and those are no roots.
wrapping = Nesting()
# A pipeline's stage learns its shapes by a training call on uninitialised memory.
inferring_shapes = Nesting()
on_adopt: list[Callable[[Any, Any], None]] = []  # given each new root, and the model in it


class _Calling(threading.local):
    # Not a depth, which would stay too high if a signal handler raised between two of our lines.
    root = 0  # the id of the root whose call this thread is in


_calling = _Calling()
_roots: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # to the user's model
_wrappers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by root
# The roots from before a fork. Only those that this process goes on to train become part of it.
_inherited: weakref.WeakSet[Any] = weakref.WeakSet()


class _Called:
    def __init__(self) -> None:
        self.last = 0  # the id of the root of the last training call


called = _Called()


@guarded
def adopt(root: Any, model: Any, wrapper: str) -> None:
    """`root` is what the script calls, and `model` is the user's module in it."""
    if root not in _roots:
        _roots[root], _wrappers[root] = weakref.ref(model), wrapper
        if not INTEGRATION.is_disabled:
            module_calls.observe(root, _before_call, first=True)  # the others need its step
        _introduce(root)


@guarded
def _introduce(root: Any) -> None:
    _inherited.discard(root)
    model = _roots[root]()
    uncompiled = holdings.uncompiled(model)
    active().emit(Model(name=type(uncompiled).__name__, wrapper=_wrappers[root]))
    watching.follow(model)
    weights.follow(uncompiled)
    for observe in on_adopt:
        observe(root, uncompiled)


def models() -> list[Any]:
    """Returns the user's models in all the roots that still exist."""
    return [model for held in list(_roots.values()) if (model := held()) is not None]


def began_this_step(model: Any) -> bool:
    """Says whether the step's first call in training mode was of this model."""
    first = active().updates.model
    return any(id(root) == first and held() is model for root, held in list(_roots.items()))


def path_of(module: Any) -> str | None:
    return next((p for model in models() for p, m in model.named_modules() if m is module), None)


def adopt_after_init(
    cls: Any,
    observers: Sequence[Callable[[dict[str, Any]], None]] = (),
    on_built: Callable[[Any], None] = lambda instance: None,
) -> None:
    """Adopts each outermost instance of a wrapper class that keeps the user's model as `module`.

    `on_built` is given the nested instances too.
    """
    of_this_class = Nesting()

    def wrapper(original: Any) -> Any:
        def init(self: Any, *args: Any, **kwargs: Any) -> Any:
            with wrapping as outermost, of_this_class as is_observed:
                if is_observed:
                    for observe in observers:
                        observe(arguments_of(original, (self, *args), kwargs))
                result = original(self, *args, **kwargs)
            on_built(self)
            if outermost:
                adopt_wrapper(self, cls.__name__)
            return result

        return init

    wrap(cls, "__init__", wrapper)


@guarded
def adopt_wrapper(root: Any, wrapper: str) -> None:
    adopt(root, root.module, wrapper)


def adopt_in_its_call(root: Any, wrapper: str) -> None:
    """Adopts a root that shows itself only in its first call, and counts that call too."""
    if root not in _roots and not _calling.root:
        adopt(root, root, wrapper)
        if not INTEGRATION.is_disabled and (finish := _before_call(root, (), {})):
            finish(None)


def observe_direct_forward(cls: Any) -> None:
    """Some scripts call a wrapper's `forward`, and so pass by its `__call__`."""
    module_calls.observe_forward(cls, _before_forward)


def _before_forward(root: Any, args: Any, kwargs: Any) -> Finish | None:
    if _calling.root or _is_left_to_pipeline(active().steps):
        return None
    if INTEGRATION.is_disabled or root not in _roots:
        return None
    return _before_call(root, args, kwargs)


def _is_left_to_pipeline(steps: StepCounter) -> bool:
    """In most steps, a pipeline's own hook does all there is to do."""
    return steps.pipeline is not None and steps.is_usual and not batches.epochs.is_wanted


def _before_call(root: Any, args: Any, kwargs: Any) -> Finish | None:
    recorder, key = active(), id(root)
    steps, timeline, updates = recorder.steps, recorder.timeline, recorder.updates
    if steps.pipeline is not None and _is_left_to_pipeline(steps):
        return None
    if (_calling.root and _calling.root != key) or module_calls.is_tracing():
        return None
    readback.drain()
    finish: Finish = _after_call
    if (root.training or _holds_training_model(root)) and sys.modules["torch"].is_grad_enabled():
        called.last = key
        if updates.has_gradients:
            optimizers.count_compiled_updates()
        is_counted = updates.forward(key, optimizers.updating)
        if not steps.is_usual or batches.epochs.is_wanted:
            finish = _sample_call(root, args, kwargs, is_counted)
        if steps.pipeline is None:  # a pipeline's step is all compute
            if is_counted:
                timeline.samples += timeline.batch_size
                if timeline.is_timed:
                    timeline.input_values += _values_in([args, kwargs])
            timeline.compute(True)
    else:
        steps.beat()
        timeline.note_evaluation()
        finish = _after_evaluation
    _calling.root = key
    return finish


def _sample_call(root: Any, args: Any, kwargs: Any, is_counted: bool) -> Finish:
    """Does what only some steps need. Returns what is to follow the call."""
    steps, check = active().steps, None
    if root in _inherited:
        _introduce(root)
    is_checked = is_counted and steps.checked and not inferring_shapes.depth
    if is_checked and not finiteness.INTEGRATION.is_disabled:
        check = finiteness.CheckedCall(steps, args, kwargs)
    if is_counted and (steps.compared or batches.epochs.is_wanted):
        batches.see(root, args, kwargs)
        active().timeline.model = _roots[root]
    return functools.partial(_after_call, check=check)


def _holds_training_model(root: Any) -> bool:
    """After a validation, Lightning puts its module back into training mode, but not DDP."""
    held = _roots.get(root)
    return held is not None and getattr(held(), "training", False)


def _values_in(inputs: Any) -> int:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return sum(leaf.numel() for _, kind, leaf in leaves.leaves(inputs) if kind == leaves.TENSOR)


def _after_evaluation(output: Any) -> None:
    _calling.root = 0
    active().timeline.note_evaluation()


def _after_call(output: Any, check: finiteness.CheckedCall | None = None) -> None:
    _calling.root = 0
    recorder = active()
    if recorder.steps.pipeline is None:
        recorder.timeline.compute(False)
    if output is module_calls.FAILED:
        return
    if recorder.core.phase == FORWARD:
        recorder.core.enter_phase(BACKWARD)
    if check:
        check.finish(output)


def _attach(torch: Any) -> None:
    active().on_fork.append(lambda: _inherited.update(_roots))


INTEGRATION = Integration("torch.root_model", {"torch": _attach})
