"""Tells the count of the steps of each update, and of gradients that are set to zero.

It also knows which weights each optimizer holds, and tells other integrations of its steps.
"""

import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from distlog.integrations.torch import module_calls
from distlog.keeping import never_free
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.patching import after, between_graphs, wrap
from distlog.recording.recorder import active
from distlog.recording.schedule import is_compared
from distlog.recording.torch_versions import never_compile
from distlog.store.progress import OPTIMIZER

_INNER = ("_optims", "_optimizer", "optimizer", "optim")  # where a wrapper keeps the real one


class Known:
    """What is kept about an optimizer that has made a step."""

    def __init__(self, optimizer: Any) -> None:
        self.is_wrapper = _is_wrapper(optimizer)
        self.first_weight = _first_weight(optimizer)  # its id, which is also the optimizer's turn
        self.steps = 0
        self.models: set[int] = set()  # the numbers of those whose weights it holds
        self.rates: list[Any] = []
        self.has_plain_rates = False
        self.observers = list(before_step)  # those that are not yet done with it
        self.after_this_step: Callable[[Any], None] | None = None  # is given the optimizer


class _Stepped:
    def __init__(self) -> None:
        self.last_weight = 0  # the id of the first weight of the optimizer that stepped last


# These observe the optimizers that are no wrappers. One in `before_step` returns True once it is
# done with an optimizer, and is then no longer told of its steps.
before_step: list[Callable[[Any, Known], bool | None]] = []
# These are told only in a compared step, by the job's count or by the optimizer's own.
before_compared_step: list[Callable[[Any, Known], None]] = []
stepped = _Stepped()
updating: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those whose updates end steps
new: "list[weakref.ref[Any]]" = []  # those that were made since the last backward pass
_all: "weakref.WeakSet[Any]" = weakref.WeakSet()
_known: dict[int, Known] = {}
# The versions of two weights of each optimizer, until the hooks have seen the job's first update.
_versions: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


def _attach(module: Any) -> None:
    torch = sys.modules["torch"]  # half imported, so `torch.compiler` is not there yet

    def hook_for(action: Callable[[Any], None]) -> Callable[..., None]:
        def hook(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling():
                return
            try:
                if torch._C._current_graph_task_id() == -1:  # not in a backward pass
                    action(optimizer)
                else:
                    updating.discard(optimizer)
            except Exception as error:
                survive(error, "counting optimizer steps")

        return never_compile(hook)

    module.register_optimizer_step_pre_hook(hook_for(_before_step))
    module.register_optimizer_step_post_hook(hook_for(_after_step))
    wrap(module.Optimizer, "add_param_group", after(_remember))
    wrap(module.Optimizer, "zero_grad", _wrap_zero_grad)
    active().on_fork.append(_observe_anew)


def _observe_anew() -> None:
    """What an observer has seen in the parent says nothing about a forked rank."""
    never_free(list(_known.values()))  # a measurement that is under way may hold pinned memory
    _known.clear()
    stepped.last_weight = 0


def _remember(result: object, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if optimizer not in _all:
        _all.add(optimizer)
        updating.add(optimizer)
        new.append(weakref.ref(optimizer))


def announce_new() -> None:
    """Runs at a backward pass, since by then a library has put its own weights into them."""
    made = [optimizer for held in new if (optimizer := held()) is not None]
    new.clear()
    for optimizer in made:
        first = next(weights_of(optimizer), None)
        runs_in_backward = optimizer in getattr(first, "_in_backward_optimizers", ())
        if runs_in_backward or _is_wrapper(optimizer):
            updating.discard(optimizer)
        elif not stepped.last_weight:
            _versions[optimizer] = _versions_of(optimizer)
    # ZeRO-3 leaves an optimizer empty between its updates, so its turn is not known yet.
    if turns := {_first_weight(one) for one in made if one in updating} - {id(None)}:
        active().updates.expect(turns)


def count_compiled_updates() -> None:
    """A compiled update runs no hook, and shows only in the weights that it has changed.

    Call this where gradients seem to be unused.
    """
    for optimizer, before in list(_versions.items()):
        now = _versions[optimizer] = _versions_of(optimizer)
        if now and all(map(operator.ne, before, now)):
            active().updates.after_update(_first_weight(optimizer))


def _versions_of(optimizer: Any) -> list[int]:
    """Takes the first and the last, since a forward pass may change one, as `max_norm` does."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        trained = [weight for weight in weights_of(optimizer) if weight.requires_grad]
        return [weight._version for weight in trained[:1] + trained[-1:]]


def _is_wrapper(optimizer: Any) -> bool:
    return any(name in vars(optimizer) for name in _INNER)


def _first_weight(optimizer: Any) -> int:
    return id(next(weights_of(optimizer), None))


def known_of(optimizer: Any) -> Known:
    if not (known := _known.get(id(optimizer))):
        known = _known[id(optimizer)] = Known(optimizer)
        weakref.finalize(optimizer, _known.pop, id(optimizer), None).atexit = False
    return known


def weights_of(optimizer: Any) -> Iterator[Any]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def all_optimizers() -> list[Any]:
    return list(_all)


def all_weights() -> Iterator[Any]:
    """Returns the weights that are in some optimizer, whether or not it has made a step."""
    return (weight for optimizer in list(_all) for weight in weights_of(optimizer))


def idle_weights() -> set[int]:
    """Returns the ids of the weights that only optimizers with no step so far hold."""
    idle = [one for one in list(_all) if id(one) not in _known or not _known[id(one)].steps]
    held = {id(weight) for optimizer in idle for weight in weights_of(optimizer)}
    if held:
        held -= {id(weight) for one in set(_all).difference(idle) for weight in weights_of(one)}
    return held


def _before_step(optimizer: Any) -> None:
    recorder, known = active(), _known.get(id(optimizer)) or known_of(optimizer)
    steps = recorder.steps
    if not known.is_wrapper:
        recorder.updates.before_update(known.first_weight)
    elif steps.pipeline is None:
        steps.enter(OPTIMIZER)
    if steps.pipeline is None:
        recorder.timeline.compute(True)
    # An update before the first step only sets up the optimizer's state.
    if not known.is_wrapper and steps.count:
        if not stepped.last_weight:
            _versions.clear()
        stepped.last_weight = known.first_weight
        for observe in known.observers:
            if observe(optimizer, known):
                known.observers = [other for other in known.observers if other is not observe]
        if steps.compared or is_compared(known.steps):
            for observe in before_compared_step:
                observe(optimizer, known)
        known.steps += 1


def _after_step(optimizer: Any) -> None:
    recorder, known = active(), _known.get(id(optimizer)) or known_of(optimizer)
    if recorder.steps.pipeline is None:
        recorder.timeline.compute(False)
    if known.is_wrapper:
        recorder.updates.leave_optimizer()
    else:
        recorder.updates.after_update(known.first_weight)
        if finish := known.after_this_step:
            known.after_this_step = None
            finish(optimizer)


def _wrap_zero_grad(original: Any) -> Any:
    def zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if active().updates.has_gradients:
            _drop_gradients(optimizer)
        return original(optimizer, *args, **kwargs)

    never_compile(_drop_gradients)
    return between_graphs(zero_grad)


@guarded
def _drop_gradients(optimizer: Any) -> None:
    if not module_calls.in_backward():
        count_compiled_updates()
        active().updates.drop_gradients(_first_weight(optimizer))


INTEGRATION = Integration("torch.optimizers", {"torch.optim.optimizer": _attach})
