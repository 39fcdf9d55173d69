"""Finds the root model, and counts steps by its training calls or by the optimizer's."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from distlog.events.job import Model
from distlog.integrations import module_calls, readback
from distlog.integrations.tensors import finiteness, watching
from distlog.recording.guard import guarded, survive
from distlog.recording.patching import Nesting, never_compile, when_imported, wrap
from distlog.recording.recorder import active
from distlog.recording.steps import BY_MODEL, BY_OPTIMIZER
from distlog.store.progress import BACKWARD, BETWEEN, FORWARD, OPTIMIZER

# DistributedModelParallel builds DDP wrappers of its own, and those are no roots.
wrapping = Nesting()
_calling = Nesting()
_roots: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # to the user's model
_counted = 0  # the id of the one root, or else optimizer, whose calls are steps


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _attach_ddp)
    when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", _attach_fsdp)
    when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", _attach_fsdp2)
    when_imported("torch.optim.optimizer", _attach_optimizers)


@guarded
def adopt(root: Any, model: Any, wrapper: str) -> None:
    """`root` is what the script calls, and `model` is the user's module in it."""
    global _counted
    if root not in _roots:
        _roots[root] = weakref.ref(model)
        _counted = 0
        active().emit(Model(name=type(model).__name__, wrapper=wrapper))
        module_calls.observe(root, _before_call, first=True)  # the others need its step
        watching.follow(model)


def path_of(module: Any) -> str | None:
    models = [model for held in _roots.values() if (model := held()) is not None]
    return next((p for model in models for p, m in model.named_modules() if m is module), None)


def _adopt_after_init(cls: Any, wrapper_name: str) -> None:
    def wrapper(original: Any) -> Any:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            with wrapping as outermost:
                original(self, *args, **kwargs)
            if outermost:
                adopt(self, self.module, wrapper_name)

        return init

    wrap(cls, "__init__", wrapper)


def _attach_ddp(module: Any) -> None:
    _adopt_after_init(module.DistributedDataParallel, "DistributedDataParallel")


def _attach_fsdp(module: Any) -> None:
    _adopt_after_init(module.FullyShardedDataParallel, "FullyShardedDataParallel")


def _attach_fsdp2(module: Any) -> None:
    """fully_shard is applied layer by layer, and only the first call shows which is the root."""

    @guarded
    def adopt_in_first_call(state: Any) -> None:
        root = state._modules[0]
        if state._is_root and root not in _roots and not _calling.depth:
            adopt(root, root, "fully_shard")
            if after := _before_call(root, (), {}):
                after(None)

    def wrapper(original: Any) -> Any:
        def lazy_init(self: Any) -> None:
            first = self._is_root is None
            original(self)
            if first and not sys.modules["torch"].compiler.is_compiling():
                adopt_in_first_call(self)

        return lazy_init

    wrap(module.FSDPState, "_lazy_init", wrapper)


def _before_call(root: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
    global _counted
    steps, check = active().steps, None
    if steps.pipeline is not None and not steps.checked:  # its own hook has done all there is
        return None
    if _calling.depth or module_calls.is_tracing():
        return None
    readback.drain()
    if root.training and sys.modules["torch"].is_grad_enabled():
        if not _counted or steps.source < BY_MODEL:
            _counted = id(root)
        if _counted != id(root) or not steps.begin(BY_MODEL, FORWARD):
            steps.enter(FORWARD)
        if _counted == id(root) and steps.checked:
            check = finiteness.Check(steps, args, kwargs)
    else:
        steps.beat()
    _calling.depth += 1
    return functools.partial(_after_call, check=check) if check else _after_call


def _after_call(output: Any, check: finiteness.Check | None = None) -> None:
    _calling.depth -= 1
    steps = active().steps
    if output is not module_calls.FAILED and steps.phase == FORWARD:
        steps.enter(BACKWARD)
    if check and output is not module_calls.FAILED:
        check.finish(output)


def _attach_optimizers(module: Any) -> None:
    torch = sys.modules["torch"]  # half imported, so `torch.compiler` is not there yet

    def hook_for(action: Callable[[Any], None]) -> Callable[[Any, Any, Any], None]:
        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if torch.compiler.is_compiling() or active().steps.pipeline is not None:
                return
            try:
                if not module_calls.in_backward():
                    action(optimizer)
            except Exception as error:
                survive(error, "counting optimizer steps")

        return never_compile(hook)

    module.register_optimizer_step_pre_hook(hook_for(_before_optimizer))
    module.register_optimizer_step_post_hook(hook_for(_after_optimizer))


def _before_optimizer(optimizer: Any) -> None:
    global _counted
    steps = active().steps
    if steps.source <= BY_OPTIMIZER and (not _counted or _counted == id(optimizer)):
        _counted = id(optimizer)
        steps.begin(BY_OPTIMIZER, OPTIMIZER)
    else:
        steps.enter(OPTIMIZER)


def _after_optimizer(optimizer: Any) -> None:
    steps = active().steps
    # A pipeline or the user says for itself where a step ends.
    if steps.source <= BY_MODEL:
        steps.enter(BETWEEN)
