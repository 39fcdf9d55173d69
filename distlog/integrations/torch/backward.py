"""Tells other integrations of each backward pass that the job runs to train."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from distlog.events.timing import COMPUTE
from distlog.integrations.torch import module_calls, optimizers
from distlog.integrations.torch.tensors import leaves
from distlog.recording.guard import guarded, survive
from distlog.recording.integration import Integration
from distlog.recording.patching import between_graphs, wrap
from distlog.recording.recorder import active
from distlog.recording.torch_versions import is_autograd_compiled, never_compile
from distlog.recording.updates import Updates

before: list[Callable[[Any], None]] = []  # given the tensors that it starts from
after: list[Callable[[Any], None]] = []


class PassFollower(Protocol):
    """Reads tensors around the passes of a few steps. It is called inside `leaves.unseen()`."""

    def before_pass(self) -> None: ...

    def after_pass(self) -> None: ...


followers: list[PassFollower] = []  # mostly empty, so that the other steps pay nothing


class _Pass(threading.local):
    """The pass that this thread is about to run."""

    tensors: Any = None  # only while `before` is told
    endings: list[Callable[[bool], object]]


_pass = _Pass()


def at_end(callback: Callable[[bool], object]) -> None:
    """An observer in `before` asks to be told whether this pass returned, as soon as it ends."""
    _pass.endings.append(callback)


def at_start(callback: Callable[[], object]) -> bool:
    """An observer in `before` asks to be called inside this pass, on the stream of its loss.

    Returns False where that cannot be done.
    """
    with sys.modules["torch"]._C.DisableTorchFunction():
        node = getattr(_pass.tensors[0], "grad_fn", None) if _pass.tensors else None
    if node is None or is_autograd_compiled() or module_calls.is_tracing():
        return False

    handle = node.register_prehook(functools.partial(_call_as_hook, callback))
    at_end(lambda has_returned: handle.remove())
    return True


@guarded
def _call_as_hook(callback: Callable[[], object], gradients: Any) -> None:
    callback()  # what a hook returns would replace the gradients


def _attach(autograd: Any) -> None:
    # torch itself swaps the two for a while, and then puts the first in the place of both.
    wrap(autograd.graph, "_engine_run_backward", _wrapper)
    autograd._engine_run_backward = autograd.graph._engine_run_backward
    never_compile(_tell)
    never_compile(_count)
    never_compile(_tell_followers)
    active().on_fork.append(followers.clear)


def _wrapper(original: Any) -> Any:
    torch = sys.modules["torch"]

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1:  # the inner pass of a checkpointed block
            return original(*args, **kwargs)
        trains = bool(args and kwargs.get("accumulate_grad"))  # autograd.grad does not by itself
        recorder = active()
        _count(recorder.updates, trains)
        if not trains:
            return original(*args, **kwargs)
        core, has_returned = recorder.core, False
        endings = _pass.endings = []
        outer = core.enter(COMPUTE)
        try:
            _pass.tensors = args[0]
            _tell(before, args[0])
            _pass.tensors = None
            if followers:
                _tell_followers(has_run=False)
            result = original(*args, **kwargs)
            has_returned = True
        finally:
            _pass.tensors, _pass.endings = None, []
            _tell(endings, has_returned)
            core.leave(outer)
        _tell(after, args[0])
        if followers:
            _tell_followers(has_run=True)
        return result

    return between_graphs(run_backward)


def _count(updates: Updates, trains: bool) -> None:
    try:
        if updates.has_gradients:
            optimizers.count_compiled_updates()
        if not trains:
            updates.note_gradients()
        elif not updates.is_step_due(optimizers.updating):
            updates.backward(begins_step=False)
        elif not module_calls.is_tracing():
            updates.backward(begins_step=True)
        if optimizers.new:
            optimizers.announce_new()
    except Exception as error:
        survive(error, "counting backward passes")


def _tell(observers: list[Any], argument: Any) -> None:
    for observe in observers:
        try:
            observe(argument)
        except Exception as error:
            survive(error, f"observing a backward pass in {observe.__module__}")


@guarded
def _tell_followers(has_run: bool) -> None:
    if not module_calls.is_tracing():
        with leaves.unseen():
            for follower in list(followers):
                if has_run:
                    follower.after_pass()
                else:
                    follower.before_pass()


INTEGRATION = Integration("torch.backward", {"torch.autograd": _attach})
